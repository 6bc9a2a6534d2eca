//! One partition's batches that have not been sent.

use std::collections::VecDeque;

use semel_client::TopicPartition;
use tokio::time::Instant;

use super::draft::Draft;
use super::memory::Memory;
use crate::batch::{Batch, BatchId, OpenBatch};
use crate::delivery::Delivery;

/// Finds a partition's queue in the accumulator, and its window in the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LaneId(pub usize);

pub(crate) struct Queue {
    partition: TopicPartition,
    /// Only the last takes records.
    batches: VecDeque<OpenBatch>,
    /// The size at which a batch is full. It falls when the topic refuses a batch for its size.
    pub batch_size: usize,
    pub has_leader: bool,
    /// The size of the latest batch, which the next is likely to reach.
    latest_size: usize,
}

/// What an append did to a queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Growth {
    Joined,
    /// The queue was empty.
    Began(Instant),
    /// The batch before the new one is full.
    Overflowed,
}

impl Queue {
    pub(super) fn new(partition: TopicPartition, batch_size: usize) -> Self {
        Self { partition, batches: VecDeque::new(), batch_size, has_leader: true, latest_size: 0 }
    }

    pub fn partition(&self) -> &TopicPartition {
        &self.partition
    }

    pub fn len(&self) -> usize {
        self.batches.len()
    }

    pub fn oldest(&self) -> Option<&OpenBatch> {
        self.batches.front()
    }

    pub fn is_oldest_full(&self) -> bool {
        self.batches.len() > 1 || self.oldest().is_some_and(|batch| batch.buffer.len() >= self.batch_size)
    }

    /// Whether about `bytes` more would fit the batch that is being filled.
    pub(super) fn has_room_for(&self, bytes: usize) -> bool {
        self.batches.back().is_some_and(|batch| batch.buffer.len() + bytes <= self.batch_size)
    }

    pub fn take_oldest(&mut self) -> Option<Batch> {
        let batch = self.batches.pop_front()?.close();
        self.latest_size = batch.plain_len;
        Some(batch)
    }

    /// Gives `None`, and changes nothing, if the record needs more than `allowed` bytes of memory.
    #[inline]
    pub(super) fn append(
        &mut self,
        draft: &Draft<'_>,
        memory: &mut Memory,
        allowed: usize,
        ids: &mut BatchId,
    ) -> Option<(Delivery, Growth)> {
        if let Some(batch) = self.batches.back_mut() {
            loop {
                match batch.push(draft.record, draft.timestamp, self.batch_size) {
                    Ok(delivery) => return Some((delivery, Growth::Joined)),
                    Err(size) if size > self.batch_size => break,
                    Err(size) => memory.grow(&mut batch.buffer, size, allowed).then_some(())?,
                }
            }
        }
        self.open_batch(draft, memory, allowed, ids)
    }

    fn open_batch(
        &mut self,
        draft: &Draft<'_>,
        memory: &mut Memory,
        allowed: usize,
        ids: &mut BatchId,
    ) -> Option<(Delivery, Growth)> {
        let expected = self.batches.back().map_or(self.latest_size, |full| full.buffer.len());
        let buffer = memory.take(draft.size, expected.min(self.batch_size), allowed)?;
        let opened = draft.parked_since.unwrap_or_else(Instant::now);
        let mut batch = OpenBatch::new(ids.issue(), self.partition.clone(), buffer, draft.timestamp, opened);
        let delivery = batch.push(draft.record, draft.timestamp, usize::MAX).expect("the buffer was sized for it");
        let growth = if self.batches.is_empty() { Growth::Began(opened) } else { Growth::Overflowed };
        self.batches.push_back(batch);
        Some((delivery, growth))
    }
}
