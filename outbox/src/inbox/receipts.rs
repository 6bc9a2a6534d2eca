//! One message's transaction: its receipt, and the handler's effects.

use std::sync::Arc;

use futures::future::BoxFuture;
use semel_client::TopicPartition;
use semel_client::internal::Environment;
use semel_consumer::{Failure, Message};
use sha2::{Digest, Sha256};
use sqlx::{Connection, Pool};
use tokio::sync::Notify;

use crate::event::ID_HEADER;
use crate::sql::schema::{FLOORS, SEEN_IDS};
use crate::sql::{Database, Dialect, Param, Session, Sql, TableName};

/// Picks out one group's rows for one partition, with [`Receipts::params`].
pub(super) const OF_PARTITION: &str = "group_id = ? AND topic = ? AND record_partition = ?";

/// One group's rows in an inbox's tables.
pub(super) struct Receipts<DB: Database> {
    pub pool: Pool<DB>,
    pub name: Arc<TableName>,
    pub group: String,
}

pub(super) struct Reception<DB: Database, Handler> {
    pub receipts: Arc<Receipts<DB>>,
    pub handler: Handler,
    pub environment: Environment,
    pub deduplicates: bool,
    pub doorbells: Vec<Arc<Notify>>,
}

impl<DB: Database> Receipts<DB> {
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

    async fn attempt_of(
        &self,
        sql: &mut dyn Sql,
        partition: &TopicPartition,
        offset: i64,
    ) -> sqlx::Result<Option<i64>> {
        let query =
            format!("SELECT attempt FROM {} WHERE {OF_PARTITION} AND record_offset = {offset}", self.name.table(""));
        sql.integer(query, &self.params(partition)).await
    }

    /// Returns `false` if it has been seen before.
    async fn note_id(&self, sql: &mut dyn Sql, id: &[u8]) -> sqlx::Result<bool> {
        let hash: String = Sha256::digest(id).iter().map(|byte| format!("{byte:02x}")).collect();
        let row = format!(
            "{} (group_id, id_hash, seen_at) VALUES (?, '{hash}', {})",
            self.name.table(SEEN_IDS),
            DB::DIALECT.now()
        );
        Ok(sql.execute(DB::DIALECT.insert_if_absent(&row), &[self.group.as_str().into()]).await? > 0)
    }
}

impl<DB: Database, Handler> Reception<DB, Handler>
where
    Handler: for<'a> Fn(Message, &'a mut DB::Connection) -> BoxFuture<'a, Result<(), Failure>>,
{
    pub async fn receive(&self, message: Message) -> Result<(), Failure> {
        let mut session = Session::open(&self.receipts.pool).await?;
        // MySQL ends a transaction at a deadlock. If the handler went on, each of its statements would commit alone.
        let is_mysql = DB::DIALECT == Dialect::MySql;
        let begin = format!("{}{}", if is_mysql { "SET autocommit = 0; " } else { "" }, DB::DIALECT.begin());
        let mut transaction = session.connection.begin_with(sqlx::AssertSqlSafe(begin)).await?;
        let applied = self.apply(message, &mut transaction).await;
        if matches!(applied, Ok(true)) {
            transaction.commit().await?;
            self.doorbells.iter().for_each(|doorbell| doorbell.notify_one());
        } else if transaction.rollback().await.is_err() {
            // Closing the connection rolls back too.
            return applied.map(drop);
        }
        if !is_mysql || session.sql().execute("SET autocommit = 1".into(), &[]).await.is_ok() {
            session.finish();
        }
        applied.map(drop)
    }

    /// Returns whether there is anything to commit.
    async fn apply(&self, message: Message, connection: &mut DB::Connection) -> Result<bool, Failure> {
        let (receipts, partition, offset) = (&self.receipts, message.topic_partition().clone(), message.offset().0);
        let attempt = (self.environment.random() >> 1).cast_signed();
        // In this order: a floor that was read first could rise, and its receipts go, before the insert.
        if !receipts.insert(DB::sql(connection), &partition, offset, attempt).await?
            || receipts.floor(DB::sql(connection), &partition).await?.is_some_and(|floor| offset < floor)
        {
            return Ok(false);
        }
        if let Some(id) = message.header(ID_HEADER).filter(|id| self.deduplicates && !id.is_empty())
            && !receipts.note_id(DB::sql(connection), id).await?
        {
            return Ok(true);
        }
        (self.handler)(message, connection).await?;
        // After an error that the handler swallowed, PostgreSQL would turn the commit into a silent rollback.
        let swallowed = "the handler returned Ok, but its transaction had failed or ended; pass SQL errors on with `?`";
        match receipts.attempt_of(DB::sql(connection), &partition, offset).await {
            Ok(stored) if stored == Some(attempt) => Ok(true),
            Ok(_) => Err(swallowed.into()),
            Err(error) => Err(format!("{swallowed}: {error}").into()),
        }
    }
}
