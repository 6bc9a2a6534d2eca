//! The transactions that are open on a partition, and those that were aborted.

use std::collections::BTreeMap;
use std::ops::Range;

use semel_protocol::{Offset, ProducerId};

use crate::model::Decision;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Aborted {
    pub producer: ProducerId,
    pub first_offset: Offset,
    marker_offset: Offset,
    /// No transaction that was aborted later starts below this, which ends a search early.
    stable_below: Offset,
}

#[derive(Debug, Default)]
pub(crate) struct TransactionIndex {
    open: BTreeMap<ProducerId, Offset>,
    /// In the order of their markers.
    aborted: Vec<Aborted>,
}

impl TransactionIndex {
    pub fn is_open(&self, producer: ProducerId) -> bool {
        self.open.contains_key(&producer)
    }

    /// Where the producer's open transaction began.
    pub fn start_of(&self, producer: ProducerId) -> Option<Offset> {
        self.open.get(&producer).copied()
    }

    pub fn first_unstable_offset(&self) -> Option<Offset> {
        self.open.values().min().copied()
    }

    pub fn record_batch(&mut self, producer: ProducerId, base_offset: Offset) {
        self.open.entry(producer).or_insert(base_offset);
    }

    /// A marker without data leaves no entry.
    pub fn record_marker(&mut self, producer: ProducerId, decision: Decision, marker_offset: Offset) {
        if let (Some(first_offset), Decision::Abort) = (self.open.remove(&producer), decision) {
            let stable_below = self.first_unstable_offset().unwrap_or(marker_offset);
            self.aborted.push(Aborted { producer, first_offset, marker_offset, stable_below });
        }
    }

    /// The aborted transactions that overlap `range`, those that began before it included.
    pub fn aborted_in(&self, range: Range<Offset>) -> Vec<Aborted> {
        let mut found = Vec::new();
        for aborted in &self.aborted[self.aborted.partition_point(|each| each.marker_offset < range.start)..] {
            if aborted.first_offset < range.end {
                found.push(*aborted);
            }
            if aborted.stable_below >= range.end {
                break;
            }
        }
        found
    }

    /// Drops the entry whose abort marker is at `offset`.
    pub fn discard_marker(&mut self, offset: Offset) -> Option<Aborted> {
        let index = self.aborted.binary_search_by_key(&offset, |aborted| aborted.marker_offset).ok()?;
        Some(self.aborted.remove(index))
    }

    pub fn discard_before(&mut self, offset: Offset) {
        self.aborted.retain(|aborted| aborted.marker_offset >= offset);
    }
}
