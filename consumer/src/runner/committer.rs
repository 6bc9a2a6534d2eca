//! The task that calls the ledger.

use std::sync::Arc;
use std::time::Duration;

use semel_client::internal::{Backoff, ErrorExt};
use semel_client::{Error, ErrorKind, TopicPartition};
use tokio::time::{Instant, sleep, timeout_at};

use super::board::{Board, Life};
use super::ledger::{GroupLink, Ledger, Settled, Settlement};
use super::scheduler::TrackId;
use crate::Committed;

/// The usual cause of a failure is a rebalance that is about to end.
const FIRST_PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Committer<L> {
    board: Arc<Board>,
    ledger: L,
    group: GroupLink,
    backoff: Backoff,
    /// The earliest time for a commit that is not urgent.
    due: Instant,
}

enum Task {
    Load(TrackId, TopicPartition, Option<Committed>),
    Settle(Settlement),
    Wait(Option<Instant>),
}

impl<L: Ledger> Committer<L> {
    pub fn new(board: Arc<Board>, ledger: L, group: GroupLink) -> Self {
        let cluster = group.cluster();
        let backoff =
            Backoff::new(cluster.environment(), FIRST_PAUSE, cluster.settings().retry_backoff_max.max(FIRST_PAUSE));
        Self { board, ledger, group, backoff, due: Instant::now() }
    }

    /// Returns only after halting the runner.
    pub async fn run(mut self) {
        let Err(cause) = self.serve().await;
        self.board.update(|state| {
            state.scheduler.halt(cause);
            if !matches!(state.life, Life::Over(_)) {
                state.life = Life::Broken;
            }
        });
    }

    async fn serve(&mut self) -> Result<std::convert::Infallible, Error> {
        self.open().await?;
        loop {
            match self.next_task() {
                Task::Load(id, partition, committed) => self.load(id, &partition, committed).await?,
                Task::Settle(settlement) => self.settle(settlement).await?,
                Task::Wait(None) => self.board.wake_committer.notified().await,
                Task::Wait(Some(due)) => drop(timeout_at(due, self.board.wake_committer.notified()).await),
            }
        }
    }

    fn next_task(&mut self) -> Task {
        self.board.update(|state| {
            let (scheduler, now) = (&mut state.scheduler, Instant::now());
            scheduler.report_depth();
            while let Some((id, committed)) = scheduler.loads.pop_front() {
                if let Some(track) = scheduler.tracks.get(&id) {
                    return Task::Load(id, track.partition.clone(), committed);
                }
            }
            if !scheduler.has_progress() {
                state.commit_trouble = None;
                return Task::Wait(None);
            }
            if now < self.due && !scheduler.is_commit_urgent() {
                return Task::Wait(Some(self.due));
            }
            self.due = now + scheduler.settings.commit_interval;
            Task::Settle(scheduler.snapshot())
        })
    }

    async fn open(&mut self) -> Result<(), Error> {
        while let Err(error) = self.ledger.open(&self.group).await {
            self.wait_out(error).await?;
        }
        Ok(())
    }

    async fn load(
        &mut self,
        id: TrackId,
        partition: &TopicPartition,
        committed: Option<Committed>,
    ) -> Result<(), Error> {
        loop {
            match self.ledger.load(partition, committed.as_ref()).await {
                Ok(start) => {
                    self.board.update(|state| state.scheduler.activate(id, committed.as_ref(), start));
                    return Ok(());
                }
                Err(error) => self.wait_out(error.at(partition)).await?,
            }
        }
    }

    async fn settle(&mut self, mut settlement: Settlement) -> Result<(), Error> {
        match self.ledger.settle(&mut settlement, &self.group).await {
            Settled::Stored => {
                self.backoff.reset();
                self.board.update(|state| {
                    state.commit_trouble = None;
                    state.scheduler.note_stored(&settlement.checkpoints);
                });
            }
            Settled::NotStored(error) => {
                self.board.update(|state| state.scheduler.restore(settlement));
                self.pause_after(error).await;
                self.due = Instant::now();
            }
            Settled::Rejected(rejected) => self.board.update(|state| state.scheduler.condemn(settlement, rejected)),
            Settled::Unknown(error) => {
                tracing::warn!(%error, "starting again from what is stored");
                self.board.update(|state| state.scheduler.forget_all());
                self.pause_after(error).await;
                self.open().await?;
            }
            Settled::Halt(error) => return Err(error),
        }
        Ok(())
    }

    async fn wait_out(&mut self, error: Error) -> Result<(), Error> {
        if error.kind() != ErrorKind::Unavailable {
            return Err(error);
        }
        tracing::warn!(%error, "the runner keeps trying");
        self.pause_after(error).await;
        Ok(())
    }

    async fn pause_after(&mut self, error: Error) {
        tracing::info!(%error, "progress was not stored");
        self.board.update(|state| {
            let since = state.commit_trouble.take().map_or_else(Instant::now, |(since, _)| since);
            state.commit_trouble = Some((since, error));
        });
        sleep(self.backoff.next_pause()).await;
    }
}
