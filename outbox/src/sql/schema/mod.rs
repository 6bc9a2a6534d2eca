//! Creating tables, and checking their version.

use semel_client::Error;
use semel_client::internal::ErrorExt;
use sqlx::Pool;

use super::{Database, Dialect, Session, Sql, TableName};
use crate::error::{misconfigured, of_database};

/// The version of both sets of tables.
const VERSION: i64 = 1;
/// Makes PostgreSQL's replicas migrate one at a time: `IF NOT EXISTS` does not. It spells "semel".
const ADVISORY_LOCK: i64 = 0x73_65_6d_65_6c;

pub(crate) const CONTROL: &str = "_control";
pub(crate) const MANIFESTS: &str = "_manifests";
pub(crate) const PARKED: &str = "_parked";
pub(crate) const FLOORS: &str = "_floors";
pub(crate) const SEEN_IDS: &str = "_ids";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Schema {
    Outbox,
    Inbox,
}

impl Schema {
    /// Each statement can be run again, and the last writes the version.
    pub fn statements(self, dialect: Dialect, name: &TableName) -> String {
        let template = match (self, dialect) {
            (Self::Outbox, Dialect::Postgres) => include_str!("outbox.postgres.sql"),
            (Self::Outbox, Dialect::MySql) => include_str!("outbox.mysql.sql"),
            (Self::Outbox, Dialect::Sqlite) => include_str!("outbox.sqlite.sql"),
            (Self::Inbox, Dialect::MySql) => include_str!("inbox.mysql.sql"),
            (Self::Inbox, Dialect::Postgres | Dialect::Sqlite) => include_str!("inbox.sql"),
        };
        let tables = ["", CONTROL, MANIFESTS, PARKED, FLOORS, SEEN_IDS].into_iter();
        let named = tables
            .fold(template.to_owned(), |text, suffix| text.replace(&format!("{{table{suffix}}}"), &name.table(suffix)));
        named.replace("{index}", &name.unqualified("_index"))
    }

    pub async fn migrate<DB: Database>(self, pool: &Pool<DB>, name: &TableName) -> Result<(), Error> {
        let migrate = async {
            let mut session = Session::begin(pool).await?;
            if DB::DIALECT == Dialect::Postgres {
                let lock = format!("SELECT pg_advisory_xact_lock({ADVISORY_LOCK})");
                session.sql().execute(lock, &[]).await.map_err(of_database)?;
            }
            // Tables that are up to date need no right to create any.
            if version_of(session.sql(), name).await.map_err(of_database)?.is_none() {
                session.sql().execute(self.statements(DB::DIALECT, name), &[]).await.map_err(of_database)?;
            }
            self.check(session.sql(), name).await?;
            session.commit().await
        };
        migrate.await.map_err(|error| error.context(format!("could not migrate the tables of {name}")))
    }

    pub async fn check(self, sql: &mut dyn Sql, name: &TableName) -> Result<(), Error> {
        match (version_of(sql, name).await.map_err(of_database)?, self) {
            (Some(VERSION), _) => {}
            (Some(other), _) => {
                return Err(misconfigured(format!(
                    "the tables of {name} have schema version {other}, and this release of Semel knows only {VERSION}; upgrade Semel"
                )));
            }
            (None, Self::Outbox) => {
                return Err(misconfigured(format!(
                    "there is no outbox {name}; call Outbox::migrate, or run `semel outbox migrate`"
                )));
            }
            (None, Self::Inbox) => return Err(misconfigured(format!("there is no inbox {name}; call Inbox::migrate"))),
        }
        let columns = match self {
            Self::Outbox => {
                "id, event_id, topic, record_key, record_value, headers, record_partition, record_timestamp, created_at"
            }
            Self::Inbox => "group_id, topic, record_partition, record_offset, attempt",
        };
        let probe = sql.execute(format!("SELECT {columns} FROM {} WHERE 1 = 0", name.table("")), &[]).await;
        probe.map(drop).map_err(|error| {
            of_database(error).context(format!("could not read {name}, which must be a table of Semel's"))
        })
    }
}

async fn version_of(sql: &mut dyn Sql, name: &TableName) -> sqlx::Result<Option<i64>> {
    if sql.integer(name.exists(CONTROL), &[]).await?.is_none() {
        return Ok(None);
    }
    sql.integer(format!("SELECT schema_version FROM {}", name.table(CONTROL)), &[]).await
}
