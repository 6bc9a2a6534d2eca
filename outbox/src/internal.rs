//! For Semel's own tests and testing tools. None of it is stable.

use std::sync::Arc;
use std::time::Duration;

use semel_client::Client;

#[cfg(feature = "sqlx")]
pub use crate::sql::sqlx::Sqlx;
use crate::store::SqlStore;
pub use crate::store::Store;
pub use crate::store::memory::{Backup, MemoryStore, MemoryWriter};
pub use crate::store::tap::{Step, Work, tap};
use crate::{Backend, Outbox, Relay};

/// The store that a relay of this outbox would use, with connections of its own.
pub fn store_of<DB: Backend>(outbox: &Outbox<DB>) -> Arc<dyn Store> {
    Arc::new(SqlStore::new(&outbox.pool, outbox.name().clone()))
}

/// A relay that, once it has found the outbox empty, looks again only when it is woken.
pub fn without_polling(relay: Relay) -> Relay {
    relay.shortest_poll(Duration::from_secs(3600)).poll_interval(Duration::from_secs(3600))
}

/// A relay with the default settings, which finds rows by polling.
pub fn relay_on(store: Arc<dyn Store>, client: &Client) -> Relay {
    Relay::on(store, Arc::default(), client)
}
