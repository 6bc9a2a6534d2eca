//! Where the databases' SQL differs.

use std::fmt::{Display, Write};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Postgres,
    MySql,
    Sqlite,
}

impl Dialect {
    pub(crate) fn quote(self, name: &str) -> String {
        if self == Self::MySql { format!("`{name}`") } else { format!("\"{name}\"") }
    }

    /// Numbers each `?`, for PostgreSQL.
    #[cfg(any(feature = "postgres", feature = "mysql", feature = "sqlite"))]
    pub(crate) fn with_placeholders(self, statement: String) -> String {
        if self != Self::Postgres {
            return statement;
        }
        let numbered =
            |(index, text): (usize, &str)| if index == 0 { text.to_owned() } else { format!("${index}{text}") };
        statement.split('?').enumerate().map(numbered).collect()
    }

    /// Begins a transaction that will write, and in which each statement sees what others have committed.
    pub(crate) fn begin(self) -> &'static str {
        match self {
            Self::Postgres => "BEGIN ISOLATION LEVEL READ COMMITTED",
            Self::MySql => "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; START TRANSACTION",
            Self::Sqlite => "BEGIN IMMEDIATE",
        }
    }

    /// Like [`begin`](Self::begin), on a connection of the relay's own. The server ends the transaction if the relay
    /// is frozen for `patience`, since it holds the control row's lock.
    pub(crate) fn begin_as_relay(self, patience: Duration) -> String {
        let (begin, millis) = (self.begin(), patience.as_millis());
        match self {
            // An outbox's statistics are nearly always wrong, and the primary key is always the right plan. A
            // manifest, and with it the rows that it lists, must be on disk before they are published.
            Self::Postgres => format!(
                "{begin}; SET LOCAL idle_in_transaction_session_timeout = {millis}; SET LOCAL tcp_user_timeout = {millis}; \
                 SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; SET LOCAL jit = off; \
                 SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'"
            ),
            Self::MySql => {
                format!("SET SESSION wait_timeout = {0}, net_write_timeout = {0}; {begin}", millis.div_ceil(1000))
            }
            Self::Sqlite => begin.into(),
        }
    }

    /// SQLite's transaction has locked everything already.
    pub(crate) fn for_update(self) -> &'static str {
        if self == Self::Sqlite { "" } else { " FOR UPDATE" }
    }

    /// The database's clock, in milliseconds since the Unix epoch.
    pub(crate) fn now(self) -> String {
        self.millis(match self {
            Self::Postgres => "clock_timestamp()",
            Self::MySql => "UTC_TIMESTAMP(3)",
            Self::Sqlite => "'now'",
        })
    }

    /// A time in UTC, in milliseconds since the Unix epoch.
    pub(crate) fn millis(self, time: &str) -> String {
        match self {
            Self::Postgres => format!("(extract(epoch FROM {time}) * 1000)::bigint"),
            Self::MySql => format!("TIMESTAMPDIFF(MICROSECOND, '1970-01-01', {time}) DIV 1000"),
            Self::Sqlite => format!("CAST((julianday({time}) - 2440587.5) * 86400000 AS INTEGER)"),
        }
    }

    /// An integer of any width, or a condition as 0 or 1, as 64 bits.
    pub(crate) fn bigint(self, value: &str) -> String {
        if self == Self::Postgres { format!("({value})::integer::bigint") } else { format!("({value})") }
    }

    /// The bytes that a column takes, or 0 for null.
    pub(crate) fn size(self, column: &str) -> String {
        match self {
            Self::Postgres => format!("coalesce(octet_length({column}), 0)::bigint"),
            Self::MySql | Self::Sqlite => format!("coalesce(octet_length({column}), 0)"),
        }
    }

    /// An insert of one row that does nothing if its key exists.
    pub(crate) fn insert_if_absent(self, rest: &str) -> String {
        match self {
            Self::MySql => format!("INSERT IGNORE INTO {rest}"),
            Self::Postgres | Self::Sqlite => format!("INSERT INTO {rest} ON CONFLICT DO NOTHING"),
        }
    }

    /// Deletes the rows whose `column`, the last of the primary key, has one of `values`, and that meet `condition`.
    pub(crate) fn delete_listed(
        self,
        table: &str,
        column: &str,
        values: impl Iterator<Item = i64>,
        condition: &str,
    ) -> String {
        let values = join(values);
        match self {
            // Given a list or a range, MariaDB scans a small table, and waits for other writers' uncommitted rows.
            Self::MySql => format!(
                "DELETE target FROM JSON_TABLE('[{values}]', '$[*]' COLUMNS (wanted BIGINT PATH '$')) listed \
                 STRAIGHT_JOIN {table} target FORCE INDEX (PRIMARY) ON target.{column} = listed.wanted WHERE {condition}"
            ),
            Self::Postgres | Self::Sqlite => {
                format!("DELETE FROM {table} WHERE {condition} AND {column} IN ({values})")
            }
        }
    }
}

/// With commas between.
pub(crate) fn join(items: impl IntoIterator<Item = impl Display>) -> String {
    let mut text = String::new();
    items.into_iter().for_each(|item| _ = write!(text, "{item},"));
    text.pop();
    text
}
