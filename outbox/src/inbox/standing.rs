//! Writing the receipts of a transaction's messages, and finding out which of them are new.

use std::collections::{BTreeMap, BTreeSet};

use semel_consumer::Message;

use super::floor::Floor;
use super::ids;
use super::origin::Original;
use super::receipts::{OnConflict, Receipt, Receipts};
use crate::event::ID_HEADER;
use crate::sql::{Sql, SqlResult};

/// What a message's receipt shows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    New,
    Handled,
    /// It needs a receipt, but another message had its id, or was its original.
    Repeat,
    /// Its offset was finished when another record had it.
    Replacement,
    /// It depends on another transaction, for this reason, so it is tried again.
    Undecided(String),
    /// It is a copy of the record at this offset, whose outcome is [unknown](Original::Unknown).
    DoubtfulCopy(i64),
}

#[derive(Clone, Copy)]
pub(super) struct Signing {
    /// A random number, which tells this transaction's receipts from any others.
    pub attempt: i64,
    pub on_conflict: OnConflict,
    pub deduplicates: bool,
}

/// `messages` are of one partition, and in its order. Each has its entry in `originals`, and gets one in the result.
pub(super) async fn sign_for(
    receipts: &Receipts,
    sql: &mut dyn Sql,
    messages: &[Message],
    originals: &[Original],
    Signing { attempt, on_conflict, deduplicates }: Signing,
) -> SqlResult<Vec<Standing>> {
    let (partition, own) = (messages[0].topic_partition(), Vec::from_iter(messages.iter().map(Receipt::of)));
    // In this order: a floor that was read first could rise, and its receipts go, before the insert.
    let are_all_new = receipts.insert_with(sql, partition, &own, attempt, on_conflict).await? == own.len();
    let stored = if are_all_new { BTreeMap::new() } else { receipts.attempts(sql, partition, &own).await? };
    let floor = Floor::read(receipts, sql, partition).await?.unwrap_or_default();

    let mut standings = Vec::with_capacity(own.len());
    for (&receipt, &original) in own.iter().zip(originals) {
        let earlier = match stored.get(&receipt.offset) {
            Some(&(earlier, written_by)) if written_by != attempt => Some(earlier),
            ours if (are_all_new || ours.is_some()) && Some(receipt.offset) >= floor.offset => None,
            _ => Some(Receipt { leader_epoch: floor.leader_epoch, timestamp: None, ..receipt }),
        };
        let standing = match earlier {
            Some(earlier) if receipt.replaces(earlier) => Standing::Replacement,
            Some(_) => Standing::Handled,
            None => of_unfinished(original, &own[..standings.len()], &standings),
        };
        if standing == Standing::Repeat {
            let offset = receipt.offset;
            tracing::warn!(%partition, offset, "passing over a redriven copy, since its original was applied");
        }
        standings.push(standing);
    }
    if deduplicates {
        find_repeats(receipts, sql, messages, &mut standings).await?;
    }
    Ok(standings)
}

/// `before` has the receipts of the earlier messages in this transaction, and `standings` what they showed.
fn of_unfinished(original: Original, before: &[Receipt], standings: &[Standing]) -> Standing {
    match original {
        Original::NotApplied => Standing::New,
        Original::Applied => Standing::Repeat,
        Original::Unknown(offset) => Standing::DoubtfulCopy(offset),
        Original::Unfinished(offset) => match before.binary_search_by_key(&offset, |receipt| receipt.offset) {
            // Both are committed, or neither is.
            Ok(index) if matches!(standings[index], Standing::New | Standing::Repeat) => Standing::Repeat,
            _ => Standing::Undecided(format!("this copy waits for the outcome of its original, at offset {offset}")),
        },
    }
}

/// Notes the ids of the new messages. One whose id has been seen, also earlier in this transaction, is a repeat.
async fn find_repeats(
    receipts: &Receipts,
    sql: &mut dyn Sql,
    messages: &[Message],
    standings: &mut [Standing],
) -> SqlResult<()> {
    let mut with_ids = Vec::new();
    for (message, standing) in messages.iter().zip(standings) {
        if matches!(standing, Standing::New | Standing::DoubtfulCopy(_))
            && let Some(id) = message.header(ID_HEADER).filter(|id| !id.is_empty())
        {
            with_ids.push((ids::hash(id), standing));
        }
    }
    let hashes = BTreeSet::from_iter(with_ids.iter().map(|(hash, _)| hash.clone()));
    let mut unseen = ids::note(receipts, sql, hashes).await?;
    for (hash, standing) in with_ids {
        match unseen.as_mut().map(|unseen| unseen.remove(&hash)) {
            Some(true) => {}
            Some(false) => *standing = Standing::Repeat,
            None => *standing = Standing::Undecided("another transaction has just noted an id of this batch".into()),
        }
    }
    Ok(())
}
