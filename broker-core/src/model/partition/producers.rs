//! What a partition remembers of each producer: its epoch and its last few batches.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use semel_protocol::batch::BatchHeader;
use semel_protocol::{ErrorCode, Offset, ProducerEpoch, ProducerId, Sequence};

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

/// Where a batch was written, which is also the answer to its duplicates.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Appended {
    pub base_offset: Offset,
    pub log_append_time: Option<Time>,
}

#[derive(Debug)]
struct Entry {
    epoch: ProducerEpoch,
    batches: VecDeque<(Sequences, Appended)>,
    active_at: Time,
}

#[derive(Debug, Default)]
pub(crate) struct Producers {
    entries: BTreeMap<ProducerId, Entry>,
}

impl Producers {
    pub fn epoch_of(&self, id: ProducerId, now: Time) -> Option<ProducerEpoch> {
        self.entry(id, now).map(|entry| entry.epoch)
    }

    /// Each producer that has not expired, with its last sequence and when it last wrote.
    pub fn active(&self, now: Time) -> impl Iterator<Item = (Producer, Sequence, Time)> {
        self.entries.keys().filter_map(move |&id| {
            let entry = self.entry(id, now)?;
            let last = entry.batches.back().map_or(Sequence::NONE, |(latest, _)| latest.last);
            Some((Producer { id, epoch: entry.epoch }, last, entry.active_at))
        })
    }

    /// Looks for an earlier copy of a batch. Of those below `restarted_at`, the leader recalls only the last.
    pub fn find_duplicate(&self, by: Producer, batch: Sequences, restarted_at: Offset, now: Time) -> Option<Appended> {
        let entry = self.entry(by.id, now).filter(|entry| entry.epoch == by.epoch)?;
        let before_restart = entry.batches.iter().filter(|(_, at)| at.base_offset < restarted_at).count();
        let mut recalled = entry.batches.iter().skip(before_restart.saturating_sub(1));
        recalled.find(|(sequences, _)| *sequences == batch).map(|(_, at)| *at)
    }

    /// An unknown producer may start at any sequence, unless it `must_start_at_zero`.
    pub fn check(&self, by: Producer, batch: Sequences, must_start_at_zero: bool, now: Time) -> Result<(), ErrorCode> {
        let expected = match self.entry(by.id, now) {
            Some(entry) if by.epoch < entry.epoch => return Err(ErrorCode::INVALID_PRODUCER_EPOCH),
            Some(entry) if by.epoch == entry.epoch => {
                entry.batches.back().map_or(Sequence(0), |(latest, _)| latest.last.after(1))
            }
            None if !must_start_at_zero => batch.first,
            _ => Sequence(0),
        };
        if batch.first == expected { Ok(()) } else { Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER) }
    }

    pub fn record_batch(&mut self, by: Producer, batch: Sequences, at: Appended, now: Time) {
        let batches = &mut self.touch(by, now).batches;
        if batches.len() == REMEMBERED_BATCHES {
            batches.pop_front();
        }
        batches.push_back((batch, at));
    }

    pub fn record_marker(&mut self, by: Producer, now: Time) {
        self.touch(by, now);
    }

    /// Whether this is the batch from which its producer's state would be read back, so that its header must stay.
    pub fn is_last_batch(&self, header: &BatchHeader, now: Time) -> bool {
        self.entry(header.producer_id, now).is_some_and(|entry| match entry.batches.back() {
            Some((_, at)) => at.base_offset == header.base_offset,
            None => header.control && header.producer_epoch == entry.epoch,
        })
    }

    /// Takes what `rebuilt` knows in place of what is known of these producers.
    pub fn replace(&mut self, ids: &BTreeSet<ProducerId>, rebuilt: Self) {
        self.entries.retain(|id, _| !ids.contains(id));
        self.entries.extend(rebuilt.entries);
    }

    pub fn expire(&mut self, now: Time) {
        self.entries.retain(|_, entry| now < entry.active_at.after(EXPIRY));
    }

    pub fn forget_all(&mut self) {
        self.entries.clear();
    }

    /// Expiry is judged on use, so that an idle cluster needs no timer for it.
    fn entry(&self, id: ProducerId, now: Time) -> Option<&Entry> {
        self.entries.get(&id).filter(|entry| now < entry.active_at.after(EXPIRY))
    }

    fn touch(&mut self, by: Producer, now: Time) -> &mut Entry {
        if self.epoch_of(by.id, now).is_none_or(|epoch| epoch < by.epoch) {
            self.entries.remove(&by.id);
        }
        let fresh = Entry { epoch: by.epoch, batches: VecDeque::new(), active_at: now };
        let entry = self.entries.entry(by.id).or_insert(fresh);
        entry.active_at = now;
        entry
    }
}
