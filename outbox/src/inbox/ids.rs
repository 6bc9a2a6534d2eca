//! The `id` headers that a group has seen.

use std::time::Duration;

use sha2::{Digest, Sha256};

use super::receipts::Receipts;
use crate::sql::schema::SEEN_IDS;
use crate::sql::{Database, Dialect, Sql};

const IDS_PER_DELETE: usize = 5000;

/// Returns `false` if the id has been seen before.
pub(super) async fn note<DB: Database>(receipts: &Receipts<DB>, sql: &mut dyn Sql, id: &[u8]) -> sqlx::Result<bool> {
    let hash: String = Sha256::digest(id).iter().map(|byte| format!("{byte:02x}")).collect();
    let (table, now) = (receipts.name.table(SEEN_IDS), DB::DIALECT.now());
    let insert = DB::DIALECT.insert_if_absent(&format!("{table} (group_id, id_hash, seen_at) VALUES (?, ?, {now})"));
    Ok(sql.execute(insert, &[receipts.group.as_str().into(), hash.as_str().into()]).await? > 0)
}

/// Deletes some of the ids that have outlived `retention`, and returns whether there may be more.
pub(super) async fn forget_some<DB: Database>(
    receipts: &Receipts<DB>,
    sql: &mut dyn Sql,
    retention: Duration,
) -> sqlx::Result<bool> {
    let (table, group) = (receipts.name.table(SEEN_IDS), receipts.group.as_str().into());
    let now = sql.integer(format!("SELECT {}", DB::DIALECT.now()), &[]).await?.unwrap_or_default();
    let before = now.saturating_sub(retention.as_millis().try_into().unwrap_or(i64::MAX));
    let is_old = format!("group_id = ? AND seen_at < {before}");
    let oldest = format!("SELECT id_hash FROM {table} WHERE {is_old} ORDER BY seen_at LIMIT {IDS_PER_DELETE}");
    if DB::DIALECT != Dialect::MySql {
        let delete = format!("DELETE FROM {table} WHERE group_id = ? AND id_hash IN ({oldest})");
        return Ok(sql.execute(delete, &[group, group]).await? == IDS_PER_DELETE as u64);
    }
    // Deleting a range would wait for the id that a running handler holds.
    let hashes = sql.fetch(oldest, &[group], |cells| cells.text(0)).await?;
    let delete = format!(
        "DELETE target FROM JSON_TABLE(?, '$[*]' COLUMNS (wanted CHAR(64) PATH '$')) listed STRAIGHT_JOIN {table} target \
         FORCE INDEX (PRIMARY) ON target.id_hash = CAST(listed.wanted AS BINARY) WHERE {is_old}"
    );
    let list = serde_json::to_string(&hashes).expect("strings always serialise");
    Ok(sql.execute(delete, &[list.as_str().into(), group]).await? == IDS_PER_DELETE as u64)
}
