//! A pooled connection that goes back to its pool only in a known state.

use semel_client::Error;
use sqlx::Pool;
use sqlx::pool::PoolConnection;

use super::{Database, Sql};
use crate::error::of_database;

/// If it is dropped unfinished, its connection is closed, which ends any transaction and any setting made for it.
pub(crate) struct Session<DB: Database> {
    pub connection: PoolConnection<DB>,
    is_finished: bool,
}

impl<DB: Database> Session<DB> {
    pub async fn open(pool: &Pool<DB>) -> Result<Self, Error> {
        Ok(Self { connection: pool.acquire().await.map_err(of_database)?, is_finished: false })
    }

    pub async fn begin(pool: &Pool<DB>) -> Result<Self, Error> {
        Self::begin_with(pool, DB::DIALECT.begin().into()).await
    }

    pub async fn begin_with(pool: &Pool<DB>, statement: String) -> Result<Self, Error> {
        let mut session = Self::open(pool).await?;
        session.sql().execute(statement, &[]).await.map_err(of_database)?;
        Ok(session)
    }

    pub fn sql(&mut self) -> &mut dyn Sql {
        DB::sql(&mut self.connection)
    }

    pub async fn commit(mut self) -> Result<(), Error> {
        self.sql().execute("COMMIT".into(), &[]).await.map_err(of_database)?;
        self.finish();
        Ok(())
    }

    /// For a connection that is as it was found.
    pub fn finish(mut self) {
        self.is_finished = true;
    }
}

impl<DB: Database> Drop for Session<DB> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.connection.close_on_drop();
        }
    }
}
