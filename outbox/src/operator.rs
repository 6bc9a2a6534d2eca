//! What an operator does about halts and parked rows.

use std::fmt;

use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorKind};

use crate::error::{misconfigured, of_database};
use crate::event::EventId;
use crate::outbox::Outbox;
use crate::sql::schema::{CONTROL, MANIFESTS, PARKED, Schema};
use crate::sql::{Backend, Dialect, Purpose, Session};
use crate::store::{Control, ROW_COLUMNS, read_control};

/// A row's `id`, which is its place in the outbox's order. That of a delayed event is negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowId(pub i64);

impl fmt::Display for RowId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// For operators. Each of these is one transaction, so dropping its future does all of it or none.
impl<DB: Backend> Outbox<DB> {
    /// Puts a parked row back, with all the others of its topic and key, to be published in their old order. Returns
    /// how many there were. Fix the cause first, or they are parked again.
    pub async fn release(&self, row: RowId) -> Result<u64, Error> {
        let (mut session, _) = self.lock().await?;
        let query = format!("SELECT lane FROM {} WHERE id = {row}", self.name().table(PARKED));
        let lane = session.sql().fetch(query, &[], |cells| cells.maybe_integer(0)).await.map_err(of_database)?.pop();
        match lane {
            Some(Some(lane)) => self.put_back(session, &format!("lane = {lane}")).await,
            Some(None) => self.put_back(session, &format!("id = {row}")).await,
            None => session.commit().await.and(Err(not_parked(row))),
        }
    }

    /// Like [`release`](Self::release), for every parked row.
    pub async fn release_all(&self) -> Result<u64, Error> {
        self.put_back(self.lock().await?.0, "1 = 1").await
    }

    /// Deletes a parked row, which is then never published. The rows behind it stay parked until they are released.
    pub async fn discard(&self, row: RowId) -> Result<(), Error> {
        let (mut session, _) = self.lock().await?;
        let delete = format!("DELETE FROM {} WHERE id = {row}", self.name().table(PARKED));
        let deleted = session.sql().execute(delete, &[]).await.map_err(of_database)?;
        session.commit().await?;
        if deleted == 0 { Err(not_parked(row)) } else { Ok(()) }
    }

    /// Ends a halt by having every row that is in the outbox published, **even if it was published before**. Repeats
    /// keep their `id` header. To spare a row that, delete it first. Returns whether there was a halt.
    pub async fn end_halt(&self) -> Result<bool, Error> {
        let (mut session, control) = self.lock().await?;
        if control.halt.is_some() {
            // Spelt as the column's default is.
            let relay_id = EventId::random().to_string();
            let relay_id = if self.pool.dialect() == Dialect::Sqlite { relay_id.replace('-', "") } else { relay_id };
            // A new name leaves behind the checkpoint that could not be matched, and parts a clone from its original.
            let restart = format!(
                "DELETE FROM {}; UPDATE {} SET relay_id = '{relay_id}', halt = NULL, owner_token = NULL, lease_until = 0, \
                 settled_number = 0, settled_token = 0, cluster_id = NULL, checkpoint_group = NULL, is_new_mirror = NULL",
                self.name().table(MANIFESTS),
                self.name().table(CONTROL),
            );
            session.sql().execute_batch(restart).await.map_err(of_database)?;
        }
        session.commit().await.map(|()| control.halt.is_some())
    }

    /// Lets relays publish to the cluster with this id, and no longer to the one so far. Returns whether that is a change.
    ///
    /// If the mirror's checkpoint lags or is missing, the batches that were under way are published again, with the same
    /// `id` headers. Rows that were published earlier are not, whether or not the mirror has them.
    ///
    /// This does not ask Kafka, so take the id from the relay's error, or from `Admin::describe_cluster`.
    pub async fn accept_mirror(&self, cluster_id: &str) -> Result<bool, Error> {
        if cluster_id.is_empty() || cluster_id.contains('\0') {
            return Err(misconfigured(format!("{cluster_id:?} is not a cluster id")));
        }
        let (mut session, control) = self.lock().await?;
        let is_another = control.target.cluster_id.is_some_and(|current| current != cluster_id);
        if is_another {
            let table = self.name().table(CONTROL);
            let accept =
                format!("UPDATE {table} SET cluster_id = ?, is_new_mirror = 1, owner_token = NULL, lease_until = 0");
            session.sql().execute(accept, &[cluster_id.into()]).await.map_err(of_database)?;
        }
        session.commit().await.map(|()| is_another)
    }

    /// Keeps the relay from choosing rows meanwhile.
    async fn lock(&self) -> Result<(Session, Control), Error> {
        let mut session = self.pool.begin(Purpose::Command).await?;
        Schema::Outbox.check(session.sql(), self.name()).await?;
        let control = read_control(session.sql(), self.name(), true).await?;
        Ok((session, control))
    }

    /// The rows get their old ids, which are below those of their keys' later rows.
    async fn put_back(&self, mut session: Session, which: &str) -> Result<u64, Error> {
        let (outbox, parked, control) = (self.name().table(""), self.name().table(PARKED), self.name().table(CONTROL));
        let overriding = self.pool.dialect().overriding_ids();
        let copy = format!(
            "INSERT INTO {outbox} ({ROW_COLUMNS}) {overriding} SELECT {ROW_COLUMNS} FROM {parked} WHERE {which}"
        );
        let released = session.sql().execute(copy, &[]).await.map_err(of_database)?;
        let finish = format!("DELETE FROM {parked} WHERE {which}; UPDATE {control} SET revision = revision + 1");
        session.sql().execute_batch(finish).await.map_err(of_database)?;
        session.commit().await?;
        self.wake_relay();
        Ok(released)
    }
}

fn not_parked(row: RowId) -> Error {
    Error::new(ErrorKind::Rejected, format!("row {row} is not parked"))
}
