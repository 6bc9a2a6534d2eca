//! What this instance has seen committed, by which it notices a database that has lost commits.

use std::collections::{BTreeMap, BTreeSet};

use semel_client::TopicPartition;

/// A stuck record keeps the floor from clearing them. A failover loses the newest commits, so those are kept.
const RECEIPTS_PER_PARTITION: usize = 100_000;

#[derive(Default)]
pub(super) struct Witness(BTreeMap<TopicPartition, Seen>);

#[derive(Default)]
struct Seen {
    floor: Option<i64>,
    receipts: BTreeSet<i64>,
    /// This instance has deleted the receipts below.
    pruned_until: i64,
}

impl Witness {
    pub fn start_over(&mut self, partition: &TopicPartition, floor: Option<i64>) {
        self.0.insert(partition.clone(), Seen { floor, ..Seen::default() });
    }

    pub fn note_receipts(&mut self, partition: &TopicPartition, offsets: impl IntoIterator<Item = i64>) {
        let Some(seen) = self.0.get_mut(partition) else { return };
        seen.receipts.extend(offsets);
        while seen.receipts.len() > RECEIPTS_PER_PARTITION {
            seen.receipts.pop_first();
        }
    }

    /// For a floor that is stored, and whose receipts are deleted.
    pub fn note_floor(&mut self, partition: &TopicPartition, floor: i64) {
        let Some(seen) = self.0.get_mut(partition) else { return };
        *seen =
            Seen { floor: seen.floor.max(Some(floor)), receipts: seen.receipts.split_off(&floor), pruned_until: floor };
    }

    pub fn pruned_until(&self, partition: &TopicPartition) -> i64 {
        self.0.get(partition).map_or(0, |seen| seen.pruned_until)
    }

    /// Whether the stored `floor`, and the stored `receipts` below `end`, account for all that was seen there.
    pub fn confirms(&self, partition: &TopicPartition, floor: Option<i64>, receipts: &[i64], end: i64) -> bool {
        let Some(seen) = self.0.get(partition) else { return true };
        let is_stored = |offset: &i64| Some(*offset) < floor || receipts.binary_search(offset).is_ok();
        floor >= seen.floor && seen.receipts.range(..end).all(is_stored)
    }
}
