//! The records that are finished but were not applied here, so that a redriven copy may take their place.
//!
//! A row stands for one offset or, with `end_offset`, for those up to that.

use semel_client::{Error, TopicPartition};

use super::receipts::{OF_PARTITION, Receipts};
use crate::sql::schema::SET_ASIDE;
use crate::sql::{Sql, SqlResult};

/// Notes one record, in the transaction that writes its receipt.
pub(super) async fn note(
    receipts: &Receipts,
    sql: &mut dyn Sql,
    partition: &TopicPartition,
    offset: i64,
) -> SqlResult<()> {
    let table = receipts.name.table(SET_ASIDE);
    let row = format!("{table} (group_id, topic, record_partition, record_offset) VALUES (?, ?, ?, {offset})");
    sql.execute(sql.dialect().insert_if_absent(&row), &receipts.params(partition)).await.map(drop)
}

/// Notes the offsets from `floor` up to `end` that have no receipt, in the transaction that passes over them. Any of
/// them may have a dead letter from before a restore or a rewind.
pub(super) async fn note_passed(
    receipts: &Receipts,
    sql: &mut dyn Sql,
    partition: &TopicPartition,
    floor: Option<i64>,
    end: i64,
) -> Result<(), Error> {
    let (table, mut from) = (receipts.name.table(SET_ASIDE), floor.unwrap_or(0));
    let between = format!("record_offset >= {from} AND record_offset < {end}");
    let finished = receipts.in_time(receipts.list(sql, partition, &between, "")).await?;
    for until in finished.iter().map(|receipt| receipt.offset).chain([end]) {
        if from < until {
            receipts.in_time(note(receipts, sql, partition, from)).await?;
            let extend = format!(
                "UPDATE {table} SET end_offset = {until} \
                 WHERE {OF_PARTITION} AND record_offset = {from} AND coalesce(end_offset, 0) < {until}"
            );
            receipts.in_time(sql.execute(extend, &receipts.params(partition))).await?;
        }
        from = until.saturating_add(1);
    }
    Ok(())
}

/// Forgets the records from `offset` on, which are about to be tried again.
pub(super) async fn forget_from(
    receipts: &Receipts,
    sql: &mut dyn Sql,
    partition: &TopicPartition,
    offset: i64,
) -> Result<(), Error> {
    let table = receipts.name.table(SET_ASIDE);
    for statement in [
        format!("DELETE FROM {table} WHERE {OF_PARTITION} AND record_offset >= {offset}"),
        format!("UPDATE {table} SET end_offset = {offset} WHERE {OF_PARTITION} AND end_offset > {offset}"),
    ] {
        receipts.in_time(sql.execute(statement, &receipts.params(partition))).await?;
    }
    Ok(())
}

pub(super) async fn contains(receipts: &Receipts, partition: &TopicPartition, offset: i64) -> Result<bool, Error> {
    // The first is the usual case, and reads one row.
    let (alone, in_range) =
        (format!("record_offset = {offset}"), format!("record_offset < {offset} AND end_offset > {offset}"));
    Ok(receipts.count(SET_ASIDE, partition, &alone).await? > 0
        || receipts.count(SET_ASIDE, partition, &in_range).await? > 0)
}
