//! The database and the cluster.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use semel::{Client, Consumer, Isolation, NewTopic, Outbox, TopicPartition};
use sqlx::{PgPool, PgTransaction, Postgres};

use crate::Options;

const PARTITIONS: i32 = 6;

pub struct Site {
    pub options: Options,
    pub pool: PgPool,
    pub outbox: Outbox<Postgres>,
    client: Client,
    topics: AtomicU32,
}

impl Site {
    pub async fn open(options: Options) -> Result<Self> {
        let pool = PgPool::connect(&options.database_url).await?;
        let outbox = Outbox::new(pool.clone());
        outbox.migrate().await?;
        let client = Client::connect(&options.bootstrap).await?;
        Ok(Self { options, pool, outbox, client, topics: AtomicU32::new(0) })
    }

    /// Rids the outbox of its deleted rows, and returns a new topic.
    pub async fn start_afresh(&self) -> Result<String> {
        sqlx::raw_sql("TRUNCATE semel_outbox").execute(&self.pool).await?;
        let topic = format!("outbox-{}-{}", std::process::id(), self.topics.fetch_add(1, Ordering::Relaxed));
        self.client.admin().create_topic(NewTopic::new(&topic).partitions(PARTITIONS)).await?;
        Ok(topic)
    }

    pub async fn reader(&self, topic: &str) -> Result<Consumer> {
        let partitions = (0..PARTITIONS).map(|partition| TopicPartition::new(topic, partition));
        Ok(Consumer::builder(&self.client).assign(partitions).isolation(Isolation::ReadCommitted).build().await?)
    }

    /// Until it ends, PostgreSQL must keep every row that is deleted.
    pub async fn hold_snapshot(&self) -> Result<PgTransaction<'static>> {
        Ok(self.pool.begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1").await?)
    }
}
