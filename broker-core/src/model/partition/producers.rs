//! What a partition remembers of each producer: its epoch and its last few batches.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use semel_protocol::batch::BatchHeader;
use semel_protocol::{ErrorCode, Offset, ProducerEpoch, ProducerId, Sequence};

use super::transactions::TransactionIndex;
use crate::model::Producer;
use crate::time::Time;

const REMEMBERED_BATCHES: usize = 5;

/// Kafka's `producer.id.expiration.ms`.
const EXPIRY: Duration = Duration::from_secs(24 * 60 * 60);

/// The sequence numbers of a batch's first and last record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sequences {
    first: Sequence,
    last: Sequence,
}

impl Sequences {
    pub fn new(first: Sequence, last_offset_delta: i32) -> Self {
        Self { first, last: first.after(last_offset_delta) }
    }
}

/// Where a batch was written. Kafka gives a duplicate the batch's latest timestamp, whoever chose that.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Appended {
    pub base_offset: Offset,
    pub log_append_time: Option<Time>,
}

#[derive(Debug)]
struct Entry {
    epoch: ProducerEpoch,
    batches: VecDeque<(Sequences, Appended)>,
    /// The latest timestamp in its last batch, which the producer chose.
    stamped: Time,
}

/// The earliest batch of a transaction that the leader has asked the coordinator about, and not yet appended.
#[derive(Clone, Copy, Debug)]
struct Attempt {
    epoch: ProducerEpoch,
    first: Sequence,
    at: Time,
}

#[derive(Debug, Default)]
pub(crate) struct Producers {
    entries: BTreeMap<ProducerId, Entry>,
    attempts: BTreeMap<ProducerId, Attempt>,
}

impl Producers {
    pub fn epoch_of(&self, id: ProducerId) -> Option<ProducerEpoch> {
        self.entries.get(&id).map(|entry| entry.epoch)
    }

    /// Each producer, with its last sequence and timestamp.
    pub fn active(&self) -> impl Iterator<Item = (Producer, Sequence, Time)> {
        self.entries.iter().map(|(&id, entry)| {
            let last = entry.batches.back().map_or(Sequence::NONE, |(latest, _)| latest.last);
            (Producer { id, epoch: entry.epoch }, last, entry.stamped)
        })
    }

    /// Looks for an earlier copy of a batch. Of those below `restarted_at`, the leader recalls only the last.
    pub fn find_duplicate(&self, by: Producer, batch: Sequences, restarted_at: Offset) -> Option<Appended> {
        let entry = self.entries.get(&by.id).filter(|entry| entry.epoch == by.epoch)?;
        let before_restart = entry.batches.iter().filter(|(_, at)| at.base_offset < restarted_at).count();
        let mut recalled = entry.batches.iter().skip(before_restart.saturating_sub(1));
        recalled.find(|(sequences, _)| *sequences == batch).map(|(_, at)| *at)
    }

    /// An unknown producer may start at any sequence, unless it `must_start_at_zero` or has attempted a lower one.
    pub fn check(&self, by: Producer, batch: Sequences, must_start_at_zero: bool) -> Result<(), ErrorCode> {
        let expected = match self.entries.get(&by.id) {
            Some(entry) if by.epoch < entry.epoch => return Err(ErrorCode::INVALID_PRODUCER_EPOCH),
            Some(entry) if by.epoch == entry.epoch => {
                entry.batches.back().map_or(Sequence(0), |(latest, _)| latest.last.after(1))
            }
            None if !must_start_at_zero => batch.first,
            _ => Sequence(0),
        };
        let overtakes = self.attempts.get(&by.id).is_some_and(|attempt| attempt.first.0 < batch.first.0);
        if batch.first == expected && !overtakes { Ok(()) } else { Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER) }
    }

    /// Keeps later batches from overtaking one that the coordinator may refuse.
    pub fn record_attempt(&mut self, by: Producer, first: Sequence, now: Time) {
        let attempt = self.attempts.entry(by.id).or_insert(Attempt { epoch: by.epoch, first, at: now });
        if by.epoch > attempt.epoch || (by.epoch == attempt.epoch && first.0 < attempt.first.0) {
            (attempt.epoch, attempt.first) = (by.epoch, first);
        }
    }

    /// Attempts are not in the log, so no other leader knows of them.
    pub fn forget_attempts(&mut self) {
        self.attempts.clear();
    }

    pub fn record_batch(&mut self, header: &BatchHeader, batch: Sequences, at: Appended) {
        let batches = &mut self.touch(header).batches;
        if batches.len() == REMEMBERED_BATCHES {
            batches.pop_front();
        }
        batches.push_back((batch, Appended { log_append_time: Some(Time(header.max_timestamp)), ..at }));
    }

    pub fn record_marker(&mut self, header: &BatchHeader) {
        self.touch(header);
    }

    /// Whether this is the batch from which its producer's state would be read back, so that its header must stay.
    pub fn is_last_batch(&self, header: &BatchHeader) -> bool {
        self.entries.get(&header.producer_id).is_some_and(|entry| match entry.batches.back() {
            Some((_, at)) => at.base_offset == header.base_offset,
            None => header.control && header.producer_epoch == entry.epoch,
        })
    }

    /// Forgets these producers' batches from `log_end` on. `rebuilt` is what the rest of the log says of them, which
    /// lacks the batches that retention or compaction has taken.
    pub fn roll_back(&mut self, log_end: Offset, ids: &BTreeSet<ProducerId>, mut rebuilt: Self) {
        let last_offset = |entry: &Entry| entry.batches.back().map(|(_, at)| at.base_offset);
        for id in ids {
            let mut remembered = self.entries.remove(id);
            remembered.iter_mut().for_each(|entry| entry.batches.retain(|(_, at)| at.base_offset < log_end));
            let remembered = remembered.filter(|entry| !entry.batches.is_empty());
            let candidates = remembered.into_iter().chain(rebuilt.entries.remove(id));
            self.entries.extend(candidates.max_by_key(last_offset).map(|entry| (*id, entry)));
        }
    }

    /// As in Kafka, age goes by the records' timestamps, so even a busy producer of old records is forgotten.
    pub(super) fn expire(&mut self, transactions: &TransactionIndex, now: Time) {
        self.entries.retain(|id, entry| now < entry.stamped.after(EXPIRY) || transactions.is_open(*id));
        self.attempts.retain(|_, attempt| now < attempt.at.after(EXPIRY));
    }

    pub fn forget_all(&mut self) {
        *self = Self::default();
    }

    fn touch(&mut self, header: &BatchHeader) -> &mut Entry {
        let (Producer { id, epoch }, stamped) = (Producer::of(header), Time(header.max_timestamp));
        if header.transactional {
            self.attempts.remove(&id);
        }
        if self.epoch_of(id).is_some_and(|known| known < epoch) {
            self.entries.remove(&id);
        }
        let entry = self.entries.entry(id).or_insert(Entry { epoch, batches: VecDeque::new(), stamped });
        entry.stamped = stamped;
        entry
    }
}
