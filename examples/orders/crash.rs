//! Kills a processor at the worst moment: its invoices and offsets are on the broker, and it has yet to commit them.

use std::convert::Infallible;
use std::future::pending;

use anyhow::Result;
use semel::Client;
use semel::testing::Instance;
use tokio::sync::oneshot;

use crate::processor::Processor;
use crate::site::Site;

/// How many invoices the processor had written when it died.
pub struct Crash {
    pub committed: usize,
    pub uncommitted: usize,
}

/// Runs a processor, and kills it in the transaction that holds the middle one of `order_count` orders.
pub async fn kill_halfway(site: &Site, order_count: usize) -> Result<Crash> {
    let instance = Instance::new(site.client_builder());
    let (report, reported) = oneshot::channel();
    let processor = instance.spawn(stall_halfway(instance.client(), site.clone(), order_count, report));
    let Ok(crash) = reported.await else {
        let Err(error) = processor.await?;
        return Err(error);
    };
    // Merely dropping the processor would abort its transaction and leave the group. A kill cuts the connections
    // first, so the brokers hear no more than they would after `kill -9`.
    instance.kill().await;
    Ok(crash)
}

async fn stall_halfway(
    client: Client,
    site: Site,
    order_count: usize,
    report: oneshot::Sender<Crash>,
) -> Result<Infallible> {
    let mut processor = Processor::start(&client, &site).await?;
    let mut committed = 0;
    let mut orders = processor.next_orders().await?;
    while committed + orders.len() <= order_count / 2 {
        committed += processor.bill(&orders).await?;
        orders = processor.next_orders().await?;
    }
    let invoices = processor.invoices_for(&orders)?;
    let mut transaction = processor.stage(invoices, &orders).await?;
    transaction.flush().await?;
    _ = report.send(Crash { committed, uncommitted: orders.len() });
    pending().await
}
