//! Callers that wait for earlier batches to settle, and the failures that they must hear of.

use semel_client::Error;
use semel_client::internal::ErrorExt;
use tokio::sync::oneshot;

use crate::batch::BatchId;
use crate::delivery::FailedBatch;

#[derive(Default)]
pub(crate) struct Flushes {
    /// Each is over when every batch below its id has settled.
    waiting: Vec<(BatchId, oneshot::Sender<()>)>,
    failed: FailedRecords,
    reported: FailedRecords,
    latest_failure: Option<Error>,
}

/// How many records a producer had failed at some moment.
#[derive(Clone, Copy, Default)]
pub(crate) struct FailedRecords(usize);

impl Flushes {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(super) fn begin(&mut self, next: BatchId) -> (oneshot::Receiver<()>, FailedRecords) {
        self.waiting.retain(|(_, waiter)| !waiter.is_closed());
        let (sender, receiver) = oneshot::channel();
        self.waiting.push((next, sender));
        (receiver, self.reported)
    }

    /// Makes those that wait for the parked record `id` wait for the batch that it joined, which is below `next`.
    pub(super) fn extend_past(&mut self, id: BatchId, next: BatchId) {
        self.waiting.iter_mut().filter(|(before, _)| id < *before).for_each(|(before, _)| *before = next);
    }

    pub fn finish(&mut self, oldest_unsettled: Option<BatchId>) {
        let over = self.waiting.extract_if(.., |(before, _)| oldest_unsettled.is_none_or(|oldest| oldest >= *before));
        over.for_each(|(_, waiter)| _ = waiter.send(()));
    }

    pub fn note(&mut self, failure: &FailedBatch) {
        self.failed.0 += failure.record_count;
        self.latest_failure = Some(failure.error.clone());
    }

    /// Fails if any record has failed that was not reported when this flush began.
    pub fn report(&mut self, at_start: FailedRecords) -> Result<(), Error> {
        self.reported = self.failed;
        match (self.failed.0 - at_start.0, self.latest_failure.clone()) {
            (0, _) | (_, None) => Ok(()),
            (1, Some(error)) => Err(error.context("a record failed")),
            (count, Some(error)) => Err(error.context(format!("{count} records failed, the latest like this"))),
        }
    }

    pub(super) fn abandon(&mut self) {
        self.waiting.clear();
    }
}
