//! Filling the outbox, and checking what comes out of it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use semel::Message;
use tokio::time::{sleep, timeout};

use crate::site::Site;

pub const KEYS: u64 = 10_000;
pub const VALUE_SIZE: usize = 200;
/// A value begins with its row's number, in this many digits.
pub const DIGITS: usize = 12;

/// Rows that are numbered from 0, and take the keys in turn.
pub struct Backlog {
    topic: String,
    rows: u64,
    last_id: i64,
}

impl Backlog {
    pub async fn load(site: &Site, rows: u64) -> Result<Self> {
        let topic = site.start_afresh().await?;
        let insert = "INSERT INTO semel_outbox (topic, record_key, record_value) \
                      SELECT $1, (n % $2)::text::bytea, rpad(lpad(n::text, $3, '0'), $4, md5(n::text))::bytea \
                      FROM generate_series(0, $5 - 1) n";
        let insert = sqlx::query(insert).bind(&topic).bind(KEYS as i64).bind(DIGITS as i32).bind(VALUE_SIZE as i32);
        insert.bind(rows as i64).execute(&site.pool).await?;
        // Leaves none of the load's own work for the drain to pay for.
        for statement in ["VACUUM ANALYZE semel_outbox", "CHECKPOINT"] {
            sqlx::raw_sql(statement).execute(&site.pool).await?;
        }
        let last_id = sqlx::query_scalar("SELECT max(id) FROM semel_outbox").fetch_one(&site.pool).await?;
        Ok(Self { topic, rows, last_id })
    }

    /// Watches one row, since counting them would take the processors from the relay.
    pub async fn last_row_deleted(&self, site: &Site) -> Result<()> {
        let mut connection = site.pool.acquire().await?;
        let look = || sqlx::query("SELECT 1 FROM semel_outbox WHERE id = $1").bind(self.last_id);
        while look().fetch_optional(&mut *connection).await?.is_some() {
            sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// Fails unless the topic holds each row once, in its key's order.
    pub async fn check_arrival(&self, site: &Site) -> Result<()> {
        ensure!(site.outbox.status().await?.backlog == 0, "rows are left in the outbox");
        let (mut reader, mut audit) = (site.reader(&self.topic).await?, Audit::new());
        let read_to_end = async {
            loop {
                match timeout(Duration::from_millis(200), reader.recv_batch()).await {
                    Ok(batch) => batch?.iter().try_for_each(|message| audit.note(message).map(drop))?,
                    Err(_) if audit.seen >= self.rows && reader.lag().await?.values().all(|lag| *lag == 0) => break,
                    Err(_) => {}
                }
            }
            anyhow::Ok(())
        };
        let ended = timeout(Duration::from_secs(120), read_to_end).await.ok().transpose()?;
        ensure!(ended.is_some() && audit.seen == self.rows, "{} of {} rows arrived", audit.seen, self.rows);
        Ok(())
    }
}

/// Knows which row each key must bring next, and so notices any loss, repeat or swap.
pub struct Audit {
    next: Vec<u64>,
    pub seen: u64,
}

impl Audit {
    pub fn new() -> Self {
        Self { next: (0..KEYS).collect(), seen: 0 }
    }

    /// Returns the row's number.
    pub fn note(&mut self, message: &Message) -> Result<u64> {
        let value = message.value().filter(|value| value.len() == VALUE_SIZE).context("a value is damaged")?;
        let number: u64 = str::from_utf8(&value[..DIGITS])?.parse()?;
        let next = &mut self.next[(number % KEYS) as usize];
        ensure!(number == *next, "row {number} arrived in the place of row {next}");
        ensure!(message.header("id").is_some(), "row {number} has no id");
        (*next, self.seen) = (number + KEYS, self.seen + 1);
        Ok(number)
    }
}
