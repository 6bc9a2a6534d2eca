//! One group's receipts, and the transactions in which they are written.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorKind, TopicPartition};
use sqlx::Pool;
use tokio::time::timeout;

use super::witness::Witness;
use crate::error::of_database;
use crate::sql::schema::FLOORS;
use crate::sql::{Database, Dialect, Param, Session, Sql, TableName};

/// Picks out one group's rows for one partition, with [`Receipts::params`].
pub(super) const OF_PARTITION: &str = "group_id = ? AND topic = ? AND record_partition = ?";

/// How long the inbox's own statements may take, beyond the wait for a frozen instance's locks.
const DATABASE_TIMEOUT: Duration = Duration::from_secs(60);

/// PostgreSQL's answer to every statement after an error.
const IN_FAILED_TRANSACTION: &str = "25P02";

/// One group's rows in an inbox's tables.
pub(super) struct Receipts<DB: Database> {
    pub pool: Pool<DB>,
    pub name: Arc<TableName>,
    pub group: String,
    pub idle_timeout: Duration,
    pub witness: Mutex<Witness>,
}

impl<DB: Database> Receipts<DB> {
    /// Begins a transaction that the server ends if this instance freezes, since its locks hold up its successor.
    /// [`release`](Self::release) the connection afterwards.
    pub fn begin_statement(&self) -> String {
        let (begin, millis) = (DB::DIALECT.begin(), self.idle_timeout.as_millis());
        match DB::DIALECT {
            Dialect::Postgres => format!(
                "{begin}; SET LOCAL idle_in_transaction_session_timeout = {millis}; SET LOCAL tcp_user_timeout = {millis}"
            ),
            // A deadlock ends the transaction. If a handler went on, autocommit would commit each of its statements.
            Dialect::MySql => format!(
                "SET @semel_autocommit = @@autocommit, @semel_wait_timeout = @@wait_timeout; \
                 SET SESSION autocommit = 0, wait_timeout = {}; {begin}",
                millis.div_ceil(1000)
            ),
            Dialect::Sqlite => begin.into(),
        }
    }

    /// Gives a connection back to the pool as it was found, or else closes it.
    pub async fn release(&self, mut session: Session<DB>) {
        let restore = "SET SESSION autocommit = @semel_autocommit, wait_timeout = @semel_wait_timeout";
        if DB::DIALECT != Dialect::MySql || self.in_time(session.sql().execute(restore.into(), &[])).await.is_ok() {
            session.finish();
        }
    }

    pub async fn begin(&self) -> Result<Session<DB>, Error> {
        let mut session = Session::open(&self.pool).await?;
        self.in_time(session.sql().execute(self.begin_statement(), &[])).await?;
        Ok(session)
    }

    pub async fn commit(&self, mut session: Session<DB>) -> Result<(), Error> {
        self.in_time(session.sql().execute("COMMIT".into(), &[])).await?;
        self.release(session).await;
        Ok(())
    }

    /// A connection to a database that has vanished can stay silent for hours.
    pub async fn in_time<T>(&self, statements: impl Future<Output = sqlx::Result<T>>) -> Result<T, Error> {
        let patience = DATABASE_TIMEOUT + self.idle_timeout;
        let silent = |_| Error::new(ErrorKind::Unavailable, format!("the database did not answer in {patience:?}"));
        timeout(patience, statements).await.map_err(silent)?.map_err(of_database)
    }

    pub fn params<'a>(&'a self, partition: &'a TopicPartition) -> [Param<'a>; 3] {
        [self.group.as_str().into(), partition.topic().into(), Param::Integer(Some(partition.partition().into()))]
    }

    /// Returns `false` if there is one already. It waits for a transaction that is writing the same.
    pub async fn insert(
        &self,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        offset: i64,
        attempt: i64,
    ) -> sqlx::Result<bool> {
        let columns = "group_id, topic, record_partition, record_offset, attempt";
        let row = format!("{} ({columns}) VALUES (?, ?, ?, {offset}, {attempt})", self.name.table(""));
        Ok(sql.execute(DB::DIALECT.insert_if_absent(&row), &self.params(partition)).await? > 0)
    }

    pub async fn floor(&self, sql: &mut dyn Sql, partition: &TopicPartition) -> sqlx::Result<Option<i64>> {
        let query = format!("SELECT floor_offset FROM {} WHERE {OF_PARTITION}", self.name.table(FLOORS));
        sql.integer(query, &self.params(partition)).await
    }

    /// A transaction that has failed holds no receipt.
    pub async fn attempt_of(
        &self,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        offset: i64,
    ) -> sqlx::Result<Option<i64>> {
        let query =
            format!("SELECT attempt FROM {} WHERE {OF_PARTITION} AND record_offset = {offset}", self.name.table(""));
        match sql.integer(query, &self.params(partition)).await {
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some(IN_FAILED_TRANSACTION) => Ok(None),
            stored => stored,
        }
    }
}
