//! Connecting so that a cluster which cannot be used is reported at once, and not after a call's minute of retries.

use anyhow::{Context, ensure};
use futures::future::select_ok;
use semel::{Admin, Client, TopicPartition};

use crate::connection::Connection;

/// A client that has had an answer at a bootstrap address, and at one that a broker advertises.
pub async fn client(connection: &Connection) -> anyhow::Result<Client> {
    let client = connection.client()?.connect().await?;
    let admin = client.admin();
    let brokers = admin.describe_cluster().await?.brokers;
    ensure!(!brokers.is_empty(), "the cluster lists no live broker");
    select_ok(brokers.iter().map(|broker| Box::pin(admin.ping(broker.id))))
        .await
        .context("no broker answers at the address that it advertises; `semel doctor` says more")?;
    Ok(client)
}

pub async fn admin(connection: &Connection) -> anyhow::Result<Admin> {
    Ok(client(connection).await?.admin())
}

/// The topics' partitions, or in each topic only the one with `number`.
pub async fn partitions(admin: &Admin, topics: &[String], number: Option<i32>) -> anyhow::Result<Vec<TopicPartition>> {
    let mut chosen = Vec::new();
    for topic in topics {
        let all = admin.describe_topic(topic).await?.partitions;
        if let Some(number) = number {
            let last = all.len().saturating_sub(1);
            let exists = all.iter().any(|partition| partition.id.partition() == number);
            ensure!(exists, "the topic {topic:?} has no partition {number}: its last is {last}");
        }
        chosen.extend(all.into_iter().map(|it| it.id).filter(|id| number.is_none_or(|it| it == id.partition())));
    }
    Ok(chosen)
}
