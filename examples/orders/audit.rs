//! Judges the processors by what the brokers hold, and takes their word for nothing.

use std::time::Duration;

use anyhow::Result;
use semel::testing::{Verdict, check};
use semel::{Client, Consumer, Isolation, Message, Offset, SeekTo, TopicPartition};
use tokio::time::{sleep, timeout};

use crate::model::{Invoice, Order};
use crate::site::{Site, partitions};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Counts the invoices that read_uncommitted gets beyond the point where read_committed has to wait.
///
/// Only an open transaction makes it wait: it would skip an aborted one.
pub async fn count_in_open_transactions(client: &Client, site: &Site) -> Result<usize> {
    let mut count = 0;
    for partition in partitions(&site.invoices) {
        let stable_end = end(client, &partition, Isolation::ReadCommitted).await?;
        count += read_to_end(client, &partition, stable_end.into(), Isolation::ReadUncommitted).await?.len();
    }
    Ok(count)
}

/// Waits until the group's committed offsets have passed every order.
pub async fn all_billed(client: &Client, site: &Site) -> Result<()> {
    // With `assign`, a consumer can see a group's offsets without joining it.
    let observer = Consumer::builder(client).group(&site.group).assign(partitions(&site.orders)).build().await?;
    for partition in partitions(&site.orders) {
        let end = end(client, &partition, Isolation::ReadCommitted).await?;
        while observer.committed(&partition).await?.map_or(Offset(0), |committed| committed.offset()) < end {
            sleep(POLL_INTERVAL).await;
        }
    }
    Ok(())
}

/// Waits until `count` invoices are committed.
pub async fn has_billed(client: &Client, site: &Site, count: usize) -> Result<()> {
    let mut reader = Consumer::builder(client).assign(partitions(&site.invoices)).build().await?;
    for _ in 0..count {
        reader.recv().await?;
    }
    Ok(())
}

/// Compares all committed invoices with those that the orders call for, customer by customer.
pub async fn compare(client: &Client, site: &Site, orders: &[Order]) -> Result<Verdict> {
    let mut seen = Vec::new();
    for partition in partitions(&site.invoices) {
        for message in read_to_end(client, &partition, SeekTo::Beginning, Isolation::ReadCommitted).await? {
            let customer = String::from_utf8(message.key().unwrap_or_default().to_vec())?;
            seen.push((customer, serde_json::from_slice(message.value().unwrap_or_default())?));
        }
    }
    Ok(check(orders.iter().map(|order| (order.customer.to_string(), Invoice::for_order(order))), seen))
}

/// Stopping at an expected count would hide duplicates, so this reads as far as anything has been written.
async fn read_to_end(
    client: &Client,
    partition: &TopicPartition,
    from: SeekTo,
    isolation: Isolation,
) -> Result<Vec<Message>> {
    let end = end(client, partition, Isolation::ReadUncommitted).await?;
    let mut reader = reader(client, partition, from, isolation).await?;
    let mut messages = Vec::new();
    while reader.position(partition).await? < end {
        // A transaction's closing marker moves the position, but is no message.
        if let Ok(batch) = timeout(POLL_INTERVAL, reader.recv_batch()).await {
            messages.extend(batch?);
        }
    }
    Ok(messages)
}

async fn end(client: &Client, partition: &TopicPartition, isolation: Isolation) -> Result<Offset> {
    Ok(reader(client, partition, SeekTo::End, isolation).await?.position(partition).await?)
}

async fn reader(client: &Client, partition: &TopicPartition, from: SeekTo, isolation: Isolation) -> Result<Consumer> {
    let mut reader = Consumer::builder(client).assign([partition.clone()]).isolation(isolation).build().await?;
    reader.seek(partition, from)?;
    Ok(reader)
}
