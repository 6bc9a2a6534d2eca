//! The calls that a listener is owed. It does no I/O.

use std::collections::VecDeque;

use semel_client::{Error, TopicPartition};
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Assigned,
    Revoked,
    Lost,
}

#[derive(Clone, Debug)]
pub(crate) struct Notice {
    pub change: Change,
    /// Sorted.
    pub partitions: Vec<TopicPartition>,
}

#[derive(Debug, Default)]
pub(crate) struct Notices {
    has_listener: bool,
    /// The first stays here until its call has ended.
    queue: VecDeque<Notice>,
    call_began: Option<Instant>,
    /// The first failed call that the application has not been told of.
    pub failure: Option<Error>,
}

impl Notices {
    pub fn new(has_listener: bool) -> Self {
        Self { has_listener, ..Self::default() }
    }

    pub fn push(&mut self, change: Change, partitions: Vec<TopicPartition>) {
        if self.has_listener && !partitions.is_empty() {
            self.queue.push_back(Notice { change, partitions });
        }
    }

    /// Revocations that the listener has yet to hear of are losses too, since it could not commit in them.
    pub fn lose(&mut self, partitions: Vec<TopicPartition>) {
        let unheard = self.queue.iter_mut().skip(self.call_began.is_some().into());
        unheard.filter(|notice| notice.change == Change::Revoked).for_each(|notice| notice.change = Change::Lost);
        self.push(Change::Lost, partitions);
    }

    /// Whether the partition must be neither read nor released yet.
    pub fn hold_back(&self, partition: &TopicPartition) -> bool {
        self.queue.iter().any(|notice| notice.partitions.binary_search(partition).is_ok())
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub fn call_began(&self) -> Option<Instant> {
        self.call_began
    }

    pub(super) fn start(&mut self, now: Instant) -> Option<Notice> {
        self.queue.front().cloned().inspect(|_| self.call_began = Some(now))
    }

    /// Returns the partitions of the call that has ended.
    pub fn end(&mut self, failure: Option<Error>) -> Vec<TopicPartition> {
        (self.call_began, self.failure) = (None, self.failure.take().or(failure));
        self.queue.pop_front().map(|notice| notice.partitions).unwrap_or_default()
    }
}
