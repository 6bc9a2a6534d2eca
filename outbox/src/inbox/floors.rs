//! Where each partition resumes, and the pruning of receipts below that.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use semel_client::internal::{AutoCreate, Cluster, ErrorExt, shared_topic};
use semel_client::{Error, ErrorKind, Offset, TopicPartition};
use semel_consumer::Committed;
use semel_consumer::internal::{Checkpoint, DeadLetterWriter, GroupLink, Ledger, Settled, Settlement, Start};
use tokio::time::{Instant, timeout};

use super::receipts::{OF_PARTITION, Receipts};
use crate::error::of_database;
use crate::sql::schema::{FLOORS, SEEN_IDS, Schema};
use crate::sql::{Database, Param, Session, Sql};

const RECEIPTS_PER_DELETE: usize = 5000;
/// Kafka's offsets are only for dashboards. A commit that takes longer goes on in the background.
const DASHBOARD_PATIENCE: Duration = Duration::from_secs(1);
const FORGET_IDS_EVERY: Duration = Duration::from_secs(60);

pub(super) struct FloorLedger<DB: Database> {
    pub receipts: Arc<Receipts<DB>>,
    pub cluster: Cluster,
    pub dead_letters: DeadLetterWriter,
    pub id_retention: Option<Duration>,
    pub forget_ids_at: Instant,
}

impl<DB: Database> FloorLedger<DB> {
    /// Gives a partition without a floor `seed` for one. Returns the floor, and the id of the topic that it counts in.
    async fn read_floor(
        &self,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        seed: Option<Offset>,
        topic_id: Option<&str>,
    ) -> sqlx::Result<(Option<i64>, Option<String>)> {
        let (table, [group, topic, number]) = (self.receipts.name.table(FLOORS), self.receipts.params(partition));
        let row = format!("{table} (group_id, topic, record_partition, floor_offset) VALUES (?, ?, ?, ?)");
        sql.execute(
            DB::DIALECT.insert_if_absent(&row),
            &[group, topic, number, Param::Integer(seed.map(|seed| seed.0))],
        )
        .await?;
        let adopt = format!("UPDATE {table} SET topic_id = ? WHERE {OF_PARTITION} AND topic_id IS NULL");
        sql.execute(adopt, &[Param::Text(topic_id), group, topic, number]).await?;
        let query = format!("SELECT floor_offset, topic_id FROM {table} WHERE {OF_PARTITION}");
        let found = sql
            .fetch(query, &[group, topic, number], |cells| Ok((cells.maybe_integer(0)?, cells.maybe_text(1)?)))
            .await;
        Ok(found?.pop().unwrap_or_default())
    }

    async fn raise_floor(
        &self,
        sql: &mut dyn Sql,
        Checkpoint { partition, offset, .. }: &Checkpoint,
    ) -> sqlx::Result<()> {
        let (name, params) = (&self.receipts.name, self.receipts.params(partition));
        let is_lower = format!("(floor_offset IS NULL OR floor_offset < {offset})");
        let raise =
            format!("UPDATE {} SET floor_offset = {offset} WHERE {OF_PARTITION} AND {is_lower}", name.table(FLOORS));
        sql.execute(raise, &params).await?;
        // By list, since deleting a range would wait for the receipt that a running handler holds.
        let below =
            format!("SELECT record_offset FROM {} WHERE {OF_PARTITION} AND record_offset < {offset}", name.table(""));
        for offsets in sql.fetch(below, &params, |cells| cells.integer(0)).await?.chunks(RECEIPTS_PER_DELETE) {
            let delete =
                DB::DIALECT.delete_listed(&name.table(""), "record_offset", offsets.iter().copied(), OF_PARTITION);
            sql.execute(delete, &params).await?;
        }
        Ok(())
    }

    async fn store(&mut self, settlement: &mut Settlement) -> Result<(), Error> {
        let set_aside = settlement.origins();
        self.dead_letters.write(&mut settlement.outputs).await?;
        let mut session = Session::begin(&self.receipts.pool).await?;
        // Or a dead letter past the floor would be handled again, after its key's later records.
        for (partition, offset) in &set_aside {
            self.receipts.insert(session.sql(), partition, offset.0, 0).await.map_err(of_database)?;
        }
        // In one order, so that an instance and its zombie cannot deadlock.
        settlement.checkpoints.sort_by(|first, second| first.partition.cmp(&second.partition));
        for checkpoint in &settlement.checkpoints {
            self.raise_floor(session.sql(), checkpoint).await.map_err(of_database)?;
        }
        session.commit().await
    }

    async fn forget_old_ids(&mut self) -> Result<(), Error> {
        let Some(retention) = self.id_retention.filter(|_| Instant::now() >= self.forget_ids_at) else { return Ok(()) };
        self.forget_ids_at = Instant::now() + FORGET_IDS_EVERY.min(retention);
        let mut session = Session::begin(&self.receipts.pool).await?;
        let now = session.sql().integer(format!("SELECT {}", DB::DIALECT.now()), &[]).await.map_err(of_database)?;
        let before = now.unwrap_or_default().saturating_sub(retention.as_millis().try_into().unwrap_or(i64::MAX));
        let delete =
            format!("DELETE FROM {} WHERE group_id = ? AND seen_at < {before}", self.receipts.name.table(SEEN_IDS));
        session.sql().execute(delete, &[self.receipts.group.as_str().into()]).await.map_err(of_database)?;
        session.commit().await
    }
}

#[async_trait]
impl<DB: Database> Ledger for FloorLedger<DB> {
    const IS_EXACT: bool = true;

    async fn open(&mut self, _: &GroupLink) -> Result<(), Error> {
        let mut session = Session::open(&self.receipts.pool).await?;
        Schema::Inbox.check(session.sql(), &self.receipts.name).await?;
        session.finish();
        Ok(())
    }

    /// The group's offset only seeds a floor, so that an existing consumer can become an inbox.
    async fn load(&mut self, partition: &TopicPartition, committed: Option<&Committed>) -> Result<Start, Error> {
        let topic = self.cluster.topic(shared_topic(partition), AutoCreate::No, self.cluster.deadline()).await?;
        let topic_id = topic.id.known().map(|id| format!("{:032x}", id.0));
        let mut session = Session::begin(&self.receipts.pool).await?;
        let stored =
            self.read_floor(session.sql(), partition, committed.map(Committed::offset), topic_id.as_deref()).await;
        let (floor, stored_id) = stored.map_err(of_database)?;
        session.commit().await?;
        if topic_id.is_some() && stored_id != topic_id {
            let message = "the topic was deleted and created again, so the inbox's positions mean nothing; set them with Inbox::rewind";
            return Err(Error::new(ErrorKind::Halted, message));
        }
        Ok(Start { offset: floor.map(Offset), map: None })
    }

    async fn settle(&mut self, settlement: &mut Settlement, group: &GroupLink) -> Settled {
        let stored = self.store(settlement).await;
        if stored.is_ok() {
            settlement.checkpoints.iter_mut().for_each(|checkpoint| checkpoint.metadata = None);
            if let Ok(Err(error)) = timeout(DASHBOARD_PATIENCE, group.commit(&settlement.checkpoints)).await {
                tracing::debug!(%error, "the group's offsets lag behind the inbox's");
            }
            if let Err(error) = self.forget_old_ids().await {
                tracing::warn!(%error, "could not delete the ids that have outlived their retention");
            }
        }
        Settled::of_plain(stored)
    }
}
