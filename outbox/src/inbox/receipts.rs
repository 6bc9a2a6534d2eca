//! One group's receipts, and the transactions in which they are written.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorKind, TopicPartition};
use semel_consumer::Message;
use semel_protocol::LeaderEpoch;
use semel_runner::internal::{MessageExt, Progress};
use tokio::time::timeout;

use super::earlier::EarlierReceipts;
use super::set_aside;
use super::witness::Witness;
use crate::error::{misconfigured, of_database};
use crate::sql::schema::{CONTROL, Schema};
use crate::sql::{Cells, Connections, Dialect, Param, Purpose, Session, Sql, SqlCode, SqlResult, TableName, join};

/// Picks out one group's rows for one partition, with [`Receipts::params`].
pub(super) const OF_PARTITION: &str = "group_id = ? AND topic = ? AND record_partition = ?";

/// How long the inbox's own statements may take, beyond the wait for a frozen instance's locks.
const DATABASE_TIMEOUT: Duration = Duration::from_secs(60);

/// PostgreSQL's answer to every statement after an error.
const IN_FAILED_TRANSACTION: &str = "25P02";

const RECEIPTS_PER_INSERT: usize = 1000;
pub(super) const RECEIPTS_PER_PAGE: usize = 5000;

/// Says that the record at an offset is finished.
#[derive(Clone, Copy, Debug)]
pub(super) struct Receipt {
    pub offset: i64,
    /// With a timestamp, this is the record's own epoch. Without, the record's is this one or an earlier one. Releases
    /// of schema version 1 store neither.
    pub leader_epoch: LeaderEpoch,
    pub timestamp: Option<i64>,
}

impl Receipt {
    pub const COLUMNS: &str = "record_offset, leader_epoch, record_timestamp";

    pub fn of(message: &Message) -> Self {
        let timestamp = Some(message.timestamp().as_millis());
        Self { offset: message.offset().0, leader_epoch: message.leader_epoch(), timestamp }
    }

    /// Reads [`COLUMNS`](Self::COLUMNS).
    pub fn read(cells: &dyn Cells) -> SqlResult<Self> {
        Ok(Self { offset: cells.integer(0)?, leader_epoch: read_epoch(cells, 1)?, timestamp: cells.maybe_integer(2)? })
    }

    /// Whether this record has taken the offset of the one that `stored` was written for. A record of an earlier epoch
    /// is itself the one that the log has lost.
    pub fn replaces(self, stored: Self) -> bool {
        let is_later = stored.leader_epoch.known().is_some_and(|epoch| self.leader_epoch > epoch);
        let has_other_time = stored.timestamp.is_some() && stored.timestamp != self.timestamp;
        is_later || (self.leader_epoch == stored.leader_epoch && has_other_time)
    }

    fn values(self, attempt: i64) -> String {
        let (epoch, timestamp) = (literal(stored_epoch(self.leader_epoch)), literal(self.timestamp));
        format!("(?, ?, ?, {}, {epoch}, {timestamp}, {attempt})", self.offset)
    }
}

/// What an insert does about a receipt that is there already.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OnConflict {
    Skip,
    /// On PostgreSQL, this halves the insert's cost.
    Fail,
}

/// [`Receipt::COLUMNS`] for several receipts, which PostgreSQL reads far faster in this form than as rows.
fn columns_of(receipts: &[Receipt]) -> String {
    let column = |value: fn(&Receipt) -> Option<i64>| {
        let first = value(&receipts[0]);
        if receipts.iter().all(|receipt| value(receipt) == first) {
            return format!("({})::bigint", literal(first));
        }
        format!("unnest('{{{}}}'::bigint[])", join(receipts.iter().map(|receipt| literal(value(receipt)))))
    };
    join([column(|it| Some(it.offset)), column(|it| stored_epoch(it.leader_epoch)), column(|it| it.timestamp)])
}

pub(super) fn read_epoch(cells: &dyn Cells, column: usize) -> SqlResult<LeaderEpoch> {
    Ok(cells.maybe_integer(column)?.and_then(|epoch| epoch.try_into().ok()).map_or(LeaderEpoch::NONE, LeaderEpoch))
}

pub(super) fn stored_epoch(epoch: LeaderEpoch) -> Option<i64> {
    epoch.known().map(|epoch| epoch.0.into())
}

pub(super) fn literal(integer: Option<i64>) -> impl Display {
    fmt::from_fn(move |f| match integer {
        Some(integer) => integer.fmt(f),
        None => f.write_str("NULL"),
    })
}

/// Reads the columns `topic, record_partition`.
pub(super) fn read_partition(cells: &dyn Cells) -> SqlResult<TopicPartition> {
    Ok(TopicPartition::new(cells.text(0)?.as_str(), cells.integer(1)?.try_into().unwrap_or(-1)))
}

/// One group's rows in an inbox's tables.
pub(super) struct Receipts {
    pub pool: Connections,
    pub name: Arc<TableName>,
    pub group: String,
    pub idle_timeout: Duration,
    pub witness: Mutex<Witness>,
    pub earlier: EarlierReceipts,
    /// The id in the control row, once the inbox has started.
    pub database: Mutex<Option<u64>>,
}

impl Receipts {
    pub async fn begin(&self) -> Result<Session, Error> {
        self.in_time(self.pool.try_begin(Purpose::Write(self.idle_timeout))).await
    }

    /// Begins a transaction that on SQLite does not wait for a running handler.
    pub async fn begin_reading(&self) -> Result<Session, Error> {
        self.in_time(self.pool.try_begin(Purpose::Read(self.idle_timeout))).await
    }

    /// Checks the tables' version, and returns the id in the control row.
    pub async fn database_id(&self) -> Result<u64, Error> {
        let mut session = self.begin_reading().await?;
        self.in_time(async { Ok(Schema::Inbox.check(session.sql(), &self.name).await) }).await??;
        let query = format!("SELECT database_id FROM {}", self.name.table(CONTROL));
        let id = self.in_time(session.sql().integer(query, &[])).await?;
        self.commit(session).await?;
        let missing =
            || misconfigured(format!("the control row of {} has no database_id; give it a random one", self.name));
        id.map(i64::cast_unsigned).ok_or_else(missing)
    }

    pub async fn commit(&self, session: Session) -> Result<(), Error> {
        self.in_time(session.try_commit()).await
    }

    /// A connection to a database that has vanished can stay silent for hours.
    pub async fn in_time<T>(&self, statements: impl Future<Output = SqlResult<T>>) -> Result<T, Error> {
        let patience = DATABASE_TIMEOUT + self.idle_timeout;
        let silent = |_| Error::new(ErrorKind::Unavailable, format!("the database did not answer in {patience:?}"));
        timeout(patience, statements).await.map_err(silent)?.map_err(of_database)
    }

    pub fn params<'a>(&'a self, partition: &'a TopicPartition) -> [Param<'a>; 3] {
        [self.group.as_str().into(), partition.topic().into(), Param::Integer(Some(partition.partition().into()))]
    }

    /// Returns how many were not there already. It waits for a transaction that is writing any of the same.
    pub async fn insert(
        &self,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        receipts: &[Receipt],
        attempt: i64,
    ) -> SqlResult<usize> {
        self.insert_with(sql, partition, receipts, attempt, OnConflict::Skip).await
    }

    pub async fn insert_with(
        &self,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        receipts: &[Receipt],
        attempt: i64,
        on_conflict: OnConflict,
    ) -> SqlResult<usize> {
        let (dialect, table, mut inserted) = (sql.dialect(), self.name.table(""), 0);
        for chunk in receipts.chunks(RECEIPTS_PER_INSERT) {
            let (rows, copies) = if dialect == Dialect::Postgres && chunk.len() > 1 {
                (format!("SELECT ?, ?, ?, {}, {attempt}", columns_of(chunk)), 1)
            } else {
                (format!("VALUES {}", join(chunk.iter().map(|receipt| receipt.values(attempt)))), chunk.len())
            };
            let rest = format!("{table} (group_id, topic, record_partition, {}, attempt) {rows}", Receipt::COLUMNS);
            let insert = match on_conflict {
                OnConflict::Skip => dialect.insert_if_absent(&rest),
                OnConflict::Fail => format!("INSERT INTO {rest}"),
            };
            inserted += sql.execute(insert, &self.params(partition).repeat(copies)).await? as usize;
        }
        Ok(inserted)
    }

    /// The stored receipts at the offsets of `wanted`, each with the attempt that wrote it.
    pub async fn attempts(
        &self,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        wanted: &[Receipt],
    ) -> SqlResult<BTreeMap<i64, (Receipt, i64)>> {
        let (columns, table, mut stored) = (Receipt::COLUMNS, self.name.table(""), BTreeMap::new());
        let read = |cells: &dyn Cells| Ok((cells.integer(0)?, (Receipt::read(cells)?, cells.integer(3)?)));
        for chunk in wanted.chunks(RECEIPTS_PER_INSERT) {
            // The limit overrules MySQL's `sql_select_limit`.
            let query = format!(
                "SELECT {columns}, attempt FROM {table} WHERE {OF_PARTITION} AND record_offset IN ({}) \
                 LIMIT {RECEIPTS_PER_INSERT}",
                join(chunk.iter().map(|receipt| receipt.offset)),
            );
            stored.extend(sql.fetch(query, &self.params(partition), read).await?);
        }
        Ok(stored)
    }

    /// Gives a receipt to each offset from `floor` on that a commit map has as finished.
    pub async fn insert_mapped(
        &self,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        progress: &Progress,
        floor: i64,
    ) -> Result<(), Error> {
        let Some(map) = &progress.map else { return Ok(()) };
        // The map does not say which of them were set aside.
        set_aside::note_passed(self, sql, partition, Some(floor), progress.end().0).await?;
        let receipt = |offset| Receipt { offset, leader_epoch: progress.leader_epoch, timestamp: None };
        let mut offsets = map.finished();
        loop {
            let next = offsets.by_ref().filter(|offset| offset.0 >= floor).take(RECEIPTS_PER_INSERT);
            let chunk = Vec::from_iter(next.map(|offset| receipt(offset.0)));
            if chunk.is_empty() {
                return Ok(());
            }
            self.in_time(self.insert(sql, partition, &chunk, 0)).await?;
        }
    }

    /// The first receipts at `offsets`, in order. If they are fewer than a full page, they are all.
    pub async fn page(
        &self,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        offsets: Range<i64>,
    ) -> SqlResult<Vec<Receipt>> {
        let condition = format!("record_offset >= {} AND record_offset < {}", offsets.start, offsets.end);
        self.list(sql, partition, &condition, &format!("LIMIT {RECEIPTS_PER_PAGE}")).await
    }

    pub async fn find(&self, sql: &mut dyn Sql, partition: &TopicPartition, offset: i64) -> SqlResult<Option<Receipt>> {
        Ok(self.list(sql, partition, &format!("record_offset = {offset}"), "").await?.pop())
    }

    /// The receipts that meet `condition`, in the order of their offsets. `limit` is a `LIMIT` clause, or empty.
    pub async fn list(
        &self,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        condition: &str,
        limit: &str,
    ) -> SqlResult<Vec<Receipt>> {
        let (columns, table) = (Receipt::COLUMNS, self.name.table(""));
        let query = format!(
            "SELECT {columns} FROM {table} WHERE {OF_PARTITION} AND {condition} ORDER BY record_offset {limit}"
        );
        sql.fetch(query, &self.params(partition), Receipt::read).await
    }

    /// How many rows of the table with this suffix meet `condition`.
    pub async fn count(&self, suffix: &str, partition: &TopicPartition, condition: &str) -> Result<u64, Error> {
        let query = format!("SELECT count(*) FROM {} WHERE {OF_PARTITION} AND {condition}", self.name.table(suffix));
        let mut session = self.begin_reading().await?;
        let count = self.in_time(session.sql().integer(query, &self.params(partition))).await?;
        self.commit(session).await?;
        Ok(count.unwrap_or(0).cast_unsigned())
    }

    /// A transaction that has failed holds no receipt.
    pub async fn attempt_of(
        &self,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        offset: i64,
    ) -> SqlResult<Option<i64>> {
        let query =
            format!("SELECT attempt FROM {} WHERE {OF_PARTITION} AND record_offset = {offset}", self.name.table(""));
        match sql.integer(query, &self.params(partition)).await {
            Err(error) if error.code() == Some(&SqlCode::Postgres(IN_FAILED_TRANSACTION.into())) => Ok(None),
            stored => stored,
        }
    }
}
