//! A partition's row in the table of floors.

use semel_client::TopicPartition;
use semel_protocol::LeaderEpoch;

use super::log::Log;
use super::receipts::{OF_PARTITION, Receipt, Receipts, literal, read_epoch, stored_epoch};
use crate::sql::schema::FLOORS;
use crate::sql::{Cells, Param, Sql, SqlResult};

/// A release of schema version 1 moves `floor_offset` and leaves the later columns as they were. So those from
/// `leader_epoch` on count only while `described_floor` equals `floor_offset`.
const COLUMNS: &str = "floor_offset, topic_id, cluster_id, overrules_group, described_floor, leader_epoch, \
                       last_offset, last_timestamp, last_epoch, last_epoch_start";

/// Where a partition resumes, and in which log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Floor {
    /// Every record below it is finished. `None` until the starting point is known.
    pub offset: Option<i64>,
    pub topic_id: Option<String>,
    pub cluster_id: Option<String>,
    /// Whether the floor holds whatever the group has committed. The inbox's next commit to Kafka ends that.
    pub overrules_group: bool,
    /// Whether it was last moved by a release whose commits carry the database's id.
    pub is_described: bool,
    /// An epoch that lasts until `offset` at least, unless the log is truncated.
    pub leader_epoch: LeaderEpoch,
    pub last: Option<LastRecord>,
}

/// The last record below the floor whose receipt described it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct LastRecord {
    pub offset: i64,
    pub timestamp: i64,
    pub epoch: LeaderEpoch,
    /// The offset of the first record that was finished in that epoch.
    pub epoch_start: i64,
}

impl Default for Floor {
    fn default() -> Self {
        Self {
            offset: None,
            topic_id: None,
            cluster_id: None,
            overrules_group: false,
            is_described: false,
            leader_epoch: LeaderEpoch::NONE,
            last: None,
        }
    }
}

impl Floor {
    /// A floor that owes nothing to earlier ones.
    pub fn starting_at(offset: i64) -> Self {
        Self { offset: Some(offset), is_described: true, ..Self::default() }
    }

    pub fn count_in(&mut self, log: &Log) {
        self.topic_id = log.topic_id().or(self.topic_id.take());
        self.cluster_id = log.cluster_id().map(str::to_owned).or(self.cluster_id.take());
    }

    /// Moves up to `offset`, unless it is higher already.
    pub fn raise(&mut self, offset: i64, leader_epoch: LeaderEpoch) {
        if self.offset < Some(offset) || (self.offset == Some(offset) && leader_epoch.known().is_some()) {
            (self.offset, self.leader_epoch) = (Some(offset), leader_epoch);
        }
    }

    /// Keeps what is needed of receipts that are about to be deleted. They are in the order of their offsets.
    pub fn note_pruned(&mut self, receipts: &[Receipt]) {
        for &Receipt { offset, leader_epoch: epoch, timestamp } in receipts {
            if let Some(timestamp) = timestamp
                && self.last.is_none_or(|last| last.offset < offset)
            {
                let epoch_start = self.last.filter(|last| last.epoch == epoch).map_or(offset, |last| last.epoch_start);
                self.last = Some(LastRecord { offset, timestamp, epoch, epoch_start });
            }
        }
    }

    pub async fn read(receipts: &Receipts, sql: &mut dyn Sql, partition: &TopicPartition) -> SqlResult<Option<Self>> {
        Self::select(receipts, sql, partition, "").await
    }

    /// Reads the row for a change, and creates it if need be.
    pub async fn lock(receipts: &Receipts, sql: &mut dyn Sql, partition: &TopicPartition) -> SqlResult<Self> {
        if let Some(floor) = Self::select(receipts, sql, partition, receipts.name.dialect().for_update()).await? {
            return Ok(floor);
        }
        let row = format!("{} (group_id, topic, record_partition) VALUES (?, ?, ?)", receipts.name.table(FLOORS));
        sql.execute(sql.dialect().insert_if_absent(&row), &receipts.params(partition)).await?;
        Ok(Self::select(receipts, sql, partition, receipts.name.dialect().for_update()).await?.unwrap_or_default())
    }

    /// Replaces a row that this transaction has [locked](Self::lock).
    pub async fn write(&self, receipts: &Receipts, sql: &mut dyn Sql, partition: &TopicPartition) -> SqlResult<()> {
        let integers = [
            ("floor_offset", self.offset),
            ("overrules_group", self.overrules_group.then_some(1)),
            ("described_floor", self.offset.filter(|_| self.is_described)),
            ("leader_epoch", stored_epoch(self.leader_epoch)),
            ("last_offset", self.last.map(|last| last.offset)),
            ("last_timestamp", self.last.map(|last| last.timestamp)),
            ("last_epoch", self.last.and_then(|last| stored_epoch(last.epoch))),
            ("last_epoch_start", self.last.map(|last| last.epoch_start)),
        ];
        let integers = integers.map(|(column, value)| format!("{column} = {}", literal(value))).join(", ");
        let table = receipts.name.table(FLOORS);
        let update = format!("UPDATE {table} SET topic_id = ?, cluster_id = ?, {integers} WHERE {OF_PARTITION}");
        let ids = [Param::Text(self.topic_id.as_deref()), Param::Text(self.cluster_id.as_deref())];
        sql.execute(update, &[&ids[..], &receipts.params(partition)].concat()).await.map(drop)
    }

    async fn select(
        receipts: &Receipts,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        locking: &str,
    ) -> SqlResult<Option<Self>> {
        let query = format!("SELECT {COLUMNS} FROM {} WHERE {OF_PARTITION}{locking}", receipts.name.table(FLOORS));
        Ok(sql.fetch(query, &receipts.params(partition), Self::of_row).await?.pop())
    }

    fn of_row(cells: &dyn Cells) -> SqlResult<Self> {
        let mut floor = Self {
            offset: cells.maybe_integer(0)?,
            topic_id: cells.maybe_text(1)?,
            cluster_id: cells.maybe_text(2)?,
            overrules_group: cells.integer(3)? != 0,
            ..Self::default()
        };
        floor.is_described = floor.offset.is_some() && cells.maybe_integer(4)? == floor.offset;
        if floor.is_described {
            floor.leader_epoch = read_epoch(cells, 5)?;
            if let Some(offset) = cells.maybe_integer(6)? {
                let (timestamp, epoch, epoch_start) = (cells.integer(7)?, read_epoch(cells, 8)?, cells.integer(9)?);
                floor.last = Some(LastRecord { offset, timestamp, epoch, epoch_start });
            }
        }
        Ok(floor)
    }
}
