//! The transaction coordinator: its table of ids, their timeouts, and the writing of markers.

mod entry;

use std::collections::BTreeMap;
use std::time::Duration;

use semel_protocol::{ErrorCode, ProducerId};

pub(crate) use self::entry::{LAST_EPOCH, Participant, Phase, Transaction};
use super::{Decision, Marker, Model, Producer, ProducerIds, Timer, TopicPartition};
use crate::TransactionVersion;
use crate::time::Time;

/// Kafka's `transactional.id.expiration.ms`.
const ID_EXPIRY: Duration = Duration::from_secs(7 * 24 * 60 * 60);

/// How long after the decision each marker is written.
#[derive(Debug)]
pub(crate) struct MarkerDelays {
    pub general: Duration,
    pub by_partition: BTreeMap<TopicPartition, Duration>,
}

impl Default for MarkerDelays {
    /// Above zero, so that a client that hurries on meets CONCURRENT_TRANSACTIONS as it does on Kafka.
    fn default() -> Self {
        Self { general: Duration::from_millis(1), by_partition: BTreeMap::new() }
    }
}

impl MarkerDelays {
    fn of(&self, participant: &Participant) -> Duration {
        match participant {
            Participant::Partition(partition) => *self.by_partition.get(partition).unwrap_or(&self.general),
            Participant::Group(_) => self.general,
        }
    }
}

/// A transactional write, to a partition or to a group's offsets, that the coordinator has yet to vouch for.
#[derive(Debug)]
pub(crate) struct Admission<'a> {
    pub transactional_id: &'a str,
    pub producer: Producer,
    pub participant: Participant,
    /// What the request's version implies, whatever the cluster has finalized.
    pub protocol: TransactionVersion,
    /// Whether the request's version may be answered with TRANSACTION_ABORTABLE.
    pub knows_abortable: bool,
}

impl Model {
    pub fn transaction(&self, id: &str) -> Option<&Transaction> {
        self.transactions.get(id).filter(|found| found.is_open() || self.now < found.updated_at.after(ID_EXPIRY))
    }

    /// Makes the id known, or known afresh if it has expired.
    pub fn ensure_transaction(&mut self, id: &str) {
        if self.transaction(id).is_none() {
            self.transactions.insert(id.to_owned(), Transaction::new(&mut self.producer_ids, self.now));
        }
    }

    /// Changes a transaction, and schedules whatever it then waits for.
    pub fn update_transaction<T>(
        &mut self,
        id: &str,
        change: impl FnOnce(&mut Transaction, &mut ProducerIds, Time) -> Result<T, ErrorCode>,
    ) -> Result<T, ErrorCode> {
        if id.is_empty() {
            return Err(ErrorCode::INVALID_REQUEST);
        }
        let is_known = self.transaction(id).is_some();
        let found = self.transactions.get_mut(id).filter(|_| is_known).ok_or(ErrorCode::INVALID_PRODUCER_ID_MAPPING)?;
        let result = change(found, &mut self.producer_ids, self.now);
        self.schedule_transaction(id);
        result
    }

    /// Registers the write (TV2), or checks that the client did (TV1).
    pub fn admit(&mut self, write: Admission<'_>) -> Result<(), ErrorCode> {
        if !self.settings.release.verifies_transactions() {
            return Ok(());
        }
        let Admission { transactional_id, producer, participant, protocol, knows_abortable } = write;
        let result = self.update_transaction(transactional_id, |transaction, _, now| match protocol {
            TransactionVersion::V1 => transaction.verify(producer, &participant),
            TransactionVersion::V2 => transaction.register(producer, vec![participant], now),
        });
        result.map_err(|error| match error {
            ErrorCode::PRODUCER_FENCED => ErrorCode::INVALID_PRODUCER_EPOCH,
            ErrorCode::TRANSACTION_ABORTABLE if !knows_abortable => ErrorCode::INVALID_TXN_STATE,
            other => other,
        })
    }

    /// Aborts the id's transaction, if one is ongoing.
    pub fn time_out_transaction(&mut self, id: &str) {
        if let Some(transaction) = self.transactions.get_mut(id).filter(|found| found.phase == Phase::Ongoing) {
            transaction.fence(self.settings.transaction_version, &mut self.producer_ids, self.now);
            self.schedule_transaction(id);
        }
    }

    /// The outcomes that are decided but whose markers have not reached `participant`.
    pub fn decisions_under_way(&self, participant: &Participant) -> BTreeMap<ProducerId, Decision> {
        let involved = self.transactions.values().filter(|found| found.participants.contains(participant));
        involved
            .filter_map(|transaction| match transaction.phase {
                Phase::Preparing(marker) => Some((marker.producer.id, marker.decision)),
                _ => None,
            })
            .collect()
    }

    /// Looks again at every open transaction, after a change to what holds markers back.
    pub fn revisit_transactions(&mut self) {
        let open = self.transactions.iter().filter(|(_, found)| found.is_open());
        for id in open.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.handle_transaction_timer(&id);
        }
    }

    pub(super) fn handle_transaction_timer(&mut self, id: &str) {
        let Some(transaction) = self.transactions.get(id) else { return };
        if let Phase::Preparing(marker) = transaction.phase {
            self.write_due_markers(id, marker);
        } else if transaction.expires_at() <= self.now {
            self.time_out_transaction(id);
        }
        self.schedule_transaction(id);
    }

    fn write_due_markers(&mut self, id: &str, marker: Marker) {
        let Some(transaction) = self.transactions.get(id) else { return };
        let (due, later): (Vec<_>, Vec<_>) =
            transaction.participants.iter().cloned().partition(|each| self.marker_time(transaction, each) <= self.now);
        for participant in &due {
            self.write_marker(participant, marker);
        }
        let Some(transaction) = self.transactions.get_mut(id) else { return };
        transaction.participants = later.into_iter().collect();
        if transaction.participants.is_empty() {
            transaction.phase = Phase::Complete(marker.decision);
        }
    }

    fn write_marker(&mut self, participant: &Participant, marker: Marker) {
        match participant {
            Participant::Partition(target) => {
                // A deleted topic needs no marker.
                if let Ok(partition) = self.topics.partition_mut(&target.topic, target.partition) {
                    partition.append_marker(marker, self.now);
                    self.logs_changed = true;
                }
            }
            Participant::Group(group) => self.offsets.entry(group.clone()).or_default().apply_marker(marker),
        }
    }

    /// A partition without a leader holds its marker back until it has one.
    fn marker_time(&self, transaction: &Transaction, participant: &Participant) -> Time {
        if let Participant::Partition(target) = participant
            && self.topics.partition(&target.topic, target.partition).is_ok_and(|found| found.leader().is_none())
        {
            return Time::NEVER;
        }
        transaction.updated_at.after(self.marker_delays.of(participant))
    }

    fn schedule_transaction(&mut self, id: &str) {
        let Some(transaction) = self.transactions.get(id) else { return };
        let deadline = match transaction.phase {
            Phase::Preparing(_) => transaction
                .participants
                .iter()
                .map(|each| self.marker_time(transaction, each))
                .min()
                .unwrap_or(self.now),
            _ => transaction.expires_at(),
        };
        self.timers.set(Timer::Transaction(id.to_owned()), deadline);
    }
}
