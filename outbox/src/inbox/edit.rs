//! An operator's changes to a partition's rows.

use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorKind, TopicPartition};
use semel_consumer::internal::Progress;
use semel_protocol::LeaderEpoch;

use super::floor::Floor;
use super::receipts::{OF_PARTITION, Receipt, Receipts};
use super::set_aside;
use crate::sql::Sql;
use crate::sql::schema::{FLOORS, LETTERS, SEEN_IDS, SET_ASIDE};

pub(super) enum Edit {
    /// Gives one record a receipt. That is safe while the group runs.
    Skip(Receipt),
    DiscardLetter(i64),
    /// `finished` is what another runner's commit map has as finished from there on.
    SkipTo {
        to: i64,
        leader_epoch: LeaderEpoch,
        finished: Option<Progress>,
    },
    /// `floor` describes the log, and stands at `to` or before.
    Rewind {
        to: i64,
        floor: Floor,
        keep_epochs_after: Option<LeaderEpoch>,
    },
    /// Forgets the progress in another log. A mirror may have the records that are set aside at the same offsets.
    Restart {
        floor: Floor,
        keeps_set_aside: bool,
    },
}

/// Makes the edits in one transaction.
pub(super) async fn apply(receipts: &Receipts, edits: Vec<(TopicPartition, Edit)>) -> Result<(), Error> {
    let mut session = receipts.begin().await?;
    for (partition, edit) in edits {
        apply_one(receipts, session.sql(), &partition, edit).await.map_err(|error| error.at(&partition))?;
    }
    receipts.commit(session).await
}

async fn apply_one(
    receipts: &Receipts,
    sql: &mut dyn Sql,
    partition: &TopicPartition,
    edit: Edit,
) -> Result<(), Error> {
    let params = receipts.params(partition);
    let delete = |suffix, condition: &str| {
        format!("DELETE FROM {} WHERE {OF_PARTITION}{condition}", receipts.name.table(suffix))
    };
    let floor = match edit {
        Edit::Skip(receipt) => {
            // In this order, as for a handler: a floor that was read first could rise, and its receipts go.
            let is_new = receipts.in_time(receipts.insert(sql, partition, &[receipt], 0)).await? > 0;
            let mut floor = receipts.in_time(Floor::lock(receipts, sql, partition)).await?;
            if !is_new || Some(receipt.offset) < floor.offset {
                return Err(finished_already(receipt.offset));
            }
            // It may have a dead letter from before a restore, whose copy is then to take its place.
            receipts.in_time(set_aside::note(receipts, sql, partition, receipt.offset)).await?;
            // The inbox would have to read the record to find its receipt, and its batch may be corrupt.
            if floor.offset == Some(receipt.offset) {
                floor.raise(receipt.offset + 1, receipt.leader_epoch);
            }
            floor
        }
        Edit::DiscardLetter(offset) => {
            let discard = delete(LETTERS, &format!(" AND record_offset = {offset}"));
            return receipts.in_time(sql.execute(discard, &params)).await.map(drop);
        }
        Edit::SkipTo { to, leader_epoch, finished } => {
            let mut floor = receipts.in_time(Floor::lock(receipts, sql, partition)).await?;
            if floor.offset < Some(to) {
                set_aside::note_passed(receipts, sql, partition, floor.offset, to).await?;
                floor.raise(to, leader_epoch);
            }
            if let Some(finished) = finished {
                receipts.insert_mapped(sql, partition, &finished, floor.offset.unwrap_or(to)).await?;
            }
            Floor { overrules_group: true, ..floor }
        }
        Edit::Rewind { to, floor, keep_epochs_after } => {
            let before = receipts.in_time(Floor::lock(receipts, sql, partition)).await?;
            let of_lost = keep_epochs_after.map(|epoch| format!(" AND coalesce(leader_epoch, -1) <= {}", epoch.0));
            let later = delete("", &format!(" AND record_offset >= {to}{}", of_lost.unwrap_or_default()));
            receipts.in_time(sql.execute(later, &params)).await?;
            // Those records are tried again, except by a rewind to where the log was cut.
            if keep_epochs_after.is_none() {
                set_aside::forget_from(receipts, sql, partition, to).await?;
            }
            if before.offset.is_none() {
                set_aside::note_passed(receipts, sql, partition, None, to).await?;
            }
            Floor { offset: before.offset.or(floor.offset).min(floor.offset), overrules_group: true, ..floor }
        }
        Edit::Restart { floor, keeps_set_aside } => {
            receipts.in_time(Floor::lock(receipts, sql, partition)).await?;
            receipts.in_time(sql.execute(delete("", ""), &params)).await?;
            if !keeps_set_aside {
                set_aside::forget_from(receipts, sql, partition, 0).await?;
                set_aside::note_passed(receipts, sql, partition, None, floor.offset.unwrap_or(0)).await?;
            }
            Floor { overrules_group: true, ..floor }
        }
    };
    receipts.in_time(floor.write(receipts, sql, partition)).await
}

pub(super) fn finished_already(offset: i64) -> Error {
    Error::new(ErrorKind::Rejected, format!("the record at offset {offset} is finished already"))
}

/// Gives all of the group's rows to the group `to`.
pub(super) async fn rename_group(receipts: &Receipts, to: &str) -> Result<(), Error> {
    let (mut session, params) = (receipts.begin().await?, [to.into(), receipts.group.as_str().into()]);
    for suffix in [FLOORS, "", LETTERS, SET_ASIDE, SEEN_IDS] {
        let update = format!("UPDATE {} SET group_id = ? WHERE group_id = ?", receipts.name.table(suffix));
        receipts.in_time(session.sql().execute(update, &params)).await?;
    }
    receipts.commit(session).await
}
