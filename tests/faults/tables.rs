//! The two ends of the path: the events that writers committed, and those that the inbox applied.
//!
//! Neither table has a constraint that would hide a duplicate.

use std::fs;
use std::path::Path;

use anyhow::Result;
use sqlx::{PgConnection, PgPool};

const SCHEMA: &str = "
    CREATE TABLE written (id bigserial, key bigint, at timestamptz DEFAULT clock_timestamp());
    CREATE TABLE booked (line bigserial, id bigint, key bigint, origin text, at timestamptz DEFAULT clock_timestamp())";

pub async fn create(pool: &PgPool) -> sqlx::Result<()> {
    sqlx::raw_sql(SCHEMA).execute(pool).await.map(drop)
}

/// Returns the ids of `count` new events. The key stays locked, so its ids rise in the order of their commits.
pub async fn write(sql: &mut PgConnection, key: i64, count: i32) -> sqlx::Result<Vec<i64>> {
    sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(key).execute(&mut *sql).await?;
    let insert = "INSERT INTO written (key) SELECT $1 FROM generate_series(1, $2) RETURNING id";
    let mut ids: Vec<i64> = sqlx::query_scalar(insert).bind(key).bind(count).fetch_all(sql).await?;
    ids.sort_unstable();
    Ok(ids)
}

pub async fn book(sql: &mut PgConnection, key: i64, id: i64, origin: &str) -> sqlx::Result<()> {
    let insert = sqlx::query("INSERT INTO booked (key, id, origin) VALUES ($1, $2, $3)");
    insert.bind(key).bind(id).bind(origin).execute(sql).await.map(drop)
}

pub async fn count_written(pool: &PgPool) -> sqlx::Result<i64> {
    sqlx::query_scalar("SELECT count(*) FROM written").fetch_one(pool).await
}

pub async fn count_booked(pool: &PgPool) -> sqlx::Result<i64> {
    sqlx::query_scalar("SELECT count(*) FROM booked").fetch_one(pool).await
}

/// Waits for any commit that a writer has left under way.
pub async fn count_unbooked(pool: &PgPool) -> sqlx::Result<i64> {
    let mut sql = pool.begin().await?;
    sqlx::query("LOCK TABLE written IN SHARE MODE").execute(&mut *sql).await?;
    let query = "SELECT count(*) FROM (SELECT id FROM written EXCEPT SELECT id FROM booked) AS unbooked";
    sqlx::query_scalar(query).fetch_one(&mut *sql).await
}

/// Writes each table for the checker, as lines of `KEY ID ORIGIN MILLISECONDS`.
pub async fn export(pool: &PgPool, folder: &Path) -> Result<()> {
    let written = "SELECT concat_ws(' ', key, id, '-', round(extract(epoch FROM at) * 1000)) FROM written ORDER BY id";
    let booked =
        "SELECT concat_ws(' ', key, id, origin, round(extract(epoch FROM at) * 1000)) FROM booked ORDER BY line";
    for (file, query) in [("written", written), ("booked", booked)] {
        let lines: Vec<String> = sqlx::query_scalar(query).fetch_all(pool).await?;
        fs::write(folder.join(file), lines.join("\n"))?;
    }
    Ok(())
}
