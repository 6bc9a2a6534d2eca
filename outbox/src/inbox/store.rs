//! Loading each partition's floor, and storing its progress.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorCode, ErrorKind, Offset, TopicPartition};
use semel_consumer::internal::{GroupLink, Lookup, RunnerKind, RunnerOffset};
use semel_runner::internal::{Checkpoint, CommitBatch, CommitOutcome, Policy, Start, Store};
use tokio::time::{Instant, timeout};

use super::floor::Floor;
use super::group_check::{Verdict, check_group, epoch_committed_for, find_other_database};
use super::halt::InboxRemedies;
use super::ids;
use super::letters::Letters;
use super::log::Log;
use super::log_check::{LogWatch, check_log};
use super::pruning::raise_floors;
use super::receipts::{OF_PARTITION, Receipts};
use super::stored::Stored;
use crate::sql::schema::FLOORS;

/// Progress does not depend on Kafka's offsets. A commit that takes longer goes on in the background.
const COMMIT_WAIT: Duration = Duration::from_secs(1);
const FORGET_IDS_EVERY: Duration = Duration::from_secs(60);
/// Floors wait meanwhile, so any further ids are left for the next commit.
const FORGET_IDS_FOR: Duration = Duration::from_secs(1);

pub(super) struct FloorStore {
    group: GroupLink,
    receipts: Arc<Receipts>,
    log_watch: Arc<LogWatch>,
    letters: Letters,
    /// The partitions whose floors overrule the group's offset until that has been replaced.
    overruling: Mutex<BTreeSet<TopicPartition>>,
    /// The most characters that a commit with a map may have.
    map_limit: usize,
    omits_maps: AtomicBool,
    id_retention: Option<Duration>,
    forget_ids_at: Mutex<Instant>,
}

impl FloorStore {
    pub fn new(
        group: GroupLink,
        receipts: Arc<Receipts>,
        log_watch: Arc<LogWatch>,
        map_limit: usize,
        id_retention: Option<Duration>,
    ) -> Self {
        Self {
            letters: Letters::new(receipts.clone(), group.client()),
            group,
            receipts,
            log_watch,
            overruling: Mutex::default(),
            map_limit,
            omits_maps: AtomicBool::new(false),
            id_retention,
            forget_ids_at: Mutex::new(Instant::now()),
        }
    }

    fn database(&self) -> u64 {
        self.receipts.database.lock().expect("`open` has read the id")
    }

    /// Stores what the verdict calls for, and returns the floor to start from.
    async fn prepare(&self, log: &Log, verdict: Verdict) -> Result<Floor, Error> {
        let (receipts, partition) = (&*self.receipts, &log.partition);
        if let Verdict::Halt(halt) = verdict {
            return Err(halt.error(receipts, partition));
        }
        let mut session = receipts.begin().await?;
        let before = receipts.in_time(Floor::lock(receipts, session.sql(), partition)).await?;
        let mut floor = before.clone();
        floor.count_in(log);
        if let Verdict::Adopt(progress) = verdict {
            if floor.offset.is_none() {
                floor.raise(progress.offset.0, progress.leader_epoch);
                floor.is_described = true;
            }
            receipts.insert_mapped(session.sql(), partition, &progress, floor.offset.unwrap_or(0)).await?;
        }
        if floor != before {
            receipts.in_time(floor.write(receipts, session.sql(), partition)).await?;
        }
        receipts.commit(session).await?;
        Ok(floor)
    }

    async fn store(&self, batch: &mut CommitBatch) -> Result<CommitOutcome, Error> {
        // Earlier letters first: after a rewind, another record's letter can have the same offset.
        self.letters.publish().await?;
        self.letters.set_aside(batch).await?;
        self.letters.publish().await?;
        if let Some(partition) = raise_floors(&self.receipts, batch.checkpoints()).await? {
            let message = "the database has lost progress that it had committed, as after a failover or a rewind";
            return Ok(CommitOutcome::Unknown(Error::new(ErrorKind::Unavailable, message).at(&partition)));
        }
        Ok(CommitOutcome::Stored)
    }

    /// The map is for a worker pool that gets the partition in mid-deployment, and cannot read receipts.
    async fn commit_offsets(&self, checkpoints: &[Checkpoint]) -> Result<(), Error> {
        let mut offsets =
            self.group.offsets(checkpoints, RunnerKind::Inbox { database: self.database() }, None, self.map_limit)?;
        let limit = if self.omits_maps.load(Ordering::Relaxed) { 0 } else { self.map_limit };
        offsets.iter_mut().filter(|offset| offset.commit().encode().len() > limit).for_each(RunnerOffset::drop_map);
        self.group.commit(&offsets).await
    }

    /// The group's offsets are now the inbox's own, so any later foreign one is news.
    async fn stop_overruling(&self, committed: &[Checkpoint]) -> Result<(), Error> {
        let receipts = &self.receipts;
        for Checkpoint { partition, .. } in committed {
            if self.overruling.lock().contains(partition) {
                let floors = receipts.name.table(FLOORS);
                let update = format!("UPDATE {floors} SET overrules_group = NULL WHERE {OF_PARTITION}");
                let mut session = receipts.begin().await?;
                receipts.in_time(session.sql().execute(update, &receipts.params(partition))).await?;
                receipts.commit(session).await?;
                self.overruling.lock().remove(partition);
            }
        }
        Ok(())
    }

    async fn forget_old_ids(&self) -> Result<(), Error> {
        let Some(retention) = self.id_retention.filter(|_| Instant::now() >= *self.forget_ids_at.lock()) else {
            return Ok(());
        };
        *self.forget_ids_at.lock() = Instant::now() + FORGET_IDS_EVERY.min(retention);
        let (receipts, stop_at) = (&self.receipts, Instant::now() + FORGET_IDS_FOR);
        loop {
            let mut session = receipts.begin().await?;
            let has_more = receipts.in_time(ids::forget_some(receipts, session.sql(), retention)).await?;
            receipts.commit(session).await?;
            match has_more {
                true if Instant::now() < stop_at => continue,
                true => *self.forget_ids_at.lock() = stop_at,
                false => {}
            }
            return Ok(());
        }
    }
}

#[async_trait]
impl Store for FloorStore {
    type Lookup = Lookup;

    /// Each takes a connection from the handlers.
    const CONCURRENT_LOADS: usize = 4;

    /// Each finished record has a receipt, so no map limits the work.
    fn policy(&self) -> Policy {
        let remedies = Arc::new(InboxRemedies(self.receipts.clone()));
        Policy { map_bytes: None, rereads_truncated_logs: false, allows_resets: false, remedies, shard_inputs: None }
    }

    async fn open(&self) -> Result<(), Error> {
        let database = self.receipts.database_id().await?;
        *self.receipts.database.lock() = Some(database);
        find_other_database(&self.receipts, &self.group.client(), database).await?.map_or(Ok(()), Err)
    }

    async fn load(&self, partition: &TopicPartition, lookup: &Lookup) -> Result<Start, Error> {
        let committed = lookup.committed.as_ref();
        let log = self.log_watch.logs.find(partition).await?;
        let stored = Stored::read(&self.receipts, partition).await?;
        let verdict = match check_log(&log, &stored).await? {
            Some(halt) => Verdict::Halt(halt),
            None => check_group(&log, &stored, committed, self.database()).await?,
        };
        let floor = self.prepare(&log, verdict).await?;
        self.receipts.witness.lock().start_over(partition, floor.offset);
        self.receipts.earlier.start_over(partition, stored.spans.iter().map(|span| span.end).max());
        self.log_watch.note_load(&log);
        if stored.letters > 0 {
            self.letters.note_waiting(partition);
        }
        if floor.overrules_group {
            self.overruling.lock().insert(partition.clone());
        }
        let leader_epoch = match floor.offset {
            // A release of schema version 1 has its floor's epoch only in Kafka.
            Some(offset) if !floor.is_described && !floor.overrules_group => {
                epoch_committed_for(&log, offset, committed)
            }
            _ => floor.leader_epoch,
        };
        Ok(Start { offset: floor.offset.map(Offset), leader_epoch, map: None })
    }

    async fn commit(&self, batch: &mut CommitBatch) -> CommitOutcome {
        match self.store(batch).await {
            Ok(CommitOutcome::Stored) => {}
            outcome => return outcome.unwrap_or_else(CommitOutcome::of_repeatable),
        }
        match timeout(COMMIT_WAIT, self.commit_offsets(batch.checkpoints())).await {
            Ok(Ok(())) => {
                if let Err(error) = self.stop_overruling(batch.checkpoints()).await {
                    return CommitOutcome::of_repeatable(error);
                }
            }
            Ok(Err(error))
                if error.code() == Some(ErrorCode::OFFSET_METADATA_TOO_LARGE)
                    && !self.omits_maps.swap(true, Ordering::Relaxed) =>
            {
                return CommitOutcome::NotStored(error);
            }
            // That soon passes, and a quiet partition has no later commit to make up for it.
            Ok(Err(error)) if error.kind() == ErrorKind::Rebalanced => return CommitOutcome::NotStored(error),
            Ok(Err(error)) => tracing::warn!(%error, "the group's offsets lag behind the inbox's"),
            Err(_) => {}
        }
        if let Err(error) = self.forget_old_ids().await {
            tracing::warn!(%error, "could not delete the ids that have outlived their retention");
        }
        CommitOutcome::Stored
    }

    fn trouble(&self) -> Option<Error> {
        self.letters.trouble()
    }
}
