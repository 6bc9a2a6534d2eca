//! Raising floors and deleting the receipts below them, a page at a time.
//!
//! A floor that was stuck can have millions of receipts to pass. In steps, no statement outlasts a `statement_timeout`,
//! and a step that fails takes none of the earlier ones back.

use semel_client::{Error, TopicPartition};
use semel_runner::internal::Checkpoint;

use super::floor::Floor;
use super::receipts::{OF_PARTITION, RECEIPTS_PER_PAGE, Receipts};
use crate::sql::{Dialect, Sql, SqlResult};

/// Stops at a partition for which the database has lost commits, and returns that.
pub(super) async fn raise_floors(
    receipts: &Receipts,
    checkpoints: &[Checkpoint],
) -> Result<Option<TopicPartition>, Error> {
    // They are sorted, so an instance and its zombie cannot deadlock.
    let mut pending = Vec::from_iter(checkpoints);
    while !pending.is_empty() {
        let (mut session, mut reached) = (receipts.begin().await?, Vec::new());
        for checkpoint in pending.drain(..) {
            match receipts.in_time(step(receipts, session.sql(), checkpoint)).await? {
                Some(offset) => reached.push((checkpoint, offset)),
                // Dropping the session rolls back the row that locking may have made, which would name no log.
                None => return Ok(Some(checkpoint.partition.clone())),
            }
        }
        receipts.commit(session).await?;
        for (checkpoint, offset) in reached {
            receipts.witness.lock().note_floor(&checkpoint.partition, offset);
            receipts.earlier.note_floor(&checkpoint.partition, offset);
            pending.extend((offset < checkpoint.progress.offset.0).then_some(checkpoint));
        }
    }
    Ok(None)
}

/// Returns the offset that it reached. It gives `None`, and changes nothing, if that would pass over records whose
/// effects the database has lost.
async fn step(receipts: &Receipts, sql: &mut dyn Sql, checkpoint: &Checkpoint) -> SqlResult<Option<i64>> {
    let (partition, goal) = (&checkpoint.partition, checkpoint.progress.offset.0);
    // PostgreSQL would otherwise walk the deleted ones again.
    let from = receipts.witness.lock().pruned_until(partition);
    // Receipts first: if another instance prunes them meanwhile, its floor accounts for them.
    let page = receipts.page(sql, partition, from..goal).await?;
    let end = page.get(RECEIPTS_PER_PAGE - 1).map_or(goal, |last| last.offset + 1);
    let offsets = Vec::from_iter(page.iter().map(|receipt| receipt.offset));
    let mut floor = Floor::lock(receipts, sql, partition).await?;
    if !receipts.witness.lock().confirms(partition, floor.offset, &offsets, end) {
        return Ok(None);
    }
    if floor.offset <= Some(end) {
        floor.raise(end, checkpoint.progress.leader_epoch);
        floor.note_pruned(&page);
        floor.is_described = true;
        floor.write(receipts, sql, partition).await?;
    }
    let Some(&first) = offsets.first() else { return Ok(Some(end)) };
    let table = receipts.name.table("");
    let delete = match sql.dialect() {
        // By list, since deleting a range would wait for the receipt that a running handler holds.
        Dialect::MySql => Dialect::MySql.delete_listed(&table, "record_offset", offsets.into_iter(), OF_PARTITION),
        Dialect::Postgres | Dialect::Sqlite => {
            format!("DELETE FROM {table} WHERE {OF_PARTITION} AND record_offset >= {first} AND record_offset < {end}")
        }
    };
    sql.execute(delete, &receipts.params(partition)).await?;
    Ok(Some(end))
}
