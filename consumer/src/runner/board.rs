//! Where a runner's steward, committer, workers and handles meet.

use std::sync::{Arc, Weak};
use std::task::Waker;

use parking_lot::Mutex;
use semel_client::Error;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::crew::Crew;
use super::scheduler::Scheduler;
use super::settings::RunnerSettings;
use crate::shared::Shared;

pub(super) struct Board {
    state: Mutex<BoardState>,
    pub wake_committer: Notify,
}

pub(super) struct BoardState {
    pub scheduler: Scheduler,
    pub crew: Crew,
    pub steward: Option<Waker>,
    pub life: Life,
    pub consumer: Weak<Shared>,
    /// Why the latest commits have failed, and since when.
    pub commit_trouble: Option<(Instant, Error)>,
    /// An outage that the consumer has reported, with no record since, and when it is over unless reported again.
    pub read_trouble: Option<(Instant, Error)>,
}

#[derive(Clone, Debug)]
pub(super) enum Life {
    Starting,
    Joined,
    /// The ledger has halted, so nothing that handlers finish can be stored.
    Broken,
    Over(Result<(), Error>),
}

impl Board {
    pub fn new(settings: RunnerSettings) -> Arc<Self> {
        let state = BoardState {
            scheduler: Scheduler::new(settings),
            crew: Crew::default(),
            steward: None,
            life: Life::Starting,
            consumer: Weak::new(),
            commit_trouble: None,
            read_trouble: None,
        };
        Arc::new(Self { state: Mutex::new(state), wake_committer: Notify::new() })
    }

    /// Makes a change, and rouses whoever it concerns. If the consumer's state is needed too, lock that first.
    pub fn update<T>(&self, change: impl FnOnce(&mut BoardState) -> T) -> T {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let BoardState { scheduler, crew, steward, .. } = &mut *state;
        scheduler.forgotten.drain(..).for_each(|track| crew.cancel(|job| job.track == track));
        let call = scheduler.has_jobs().then(|| crew.call()).flatten();
        let steward = std::mem::take(&mut scheduler.rouse_steward).then(|| steward.take()).flatten();
        let rouse_committer = std::mem::take(&mut scheduler.rouse_committer);
        drop(state);
        call.into_iter().for_each(|call| call.make());
        steward.into_iter().for_each(Waker::wake);
        if rouse_committer {
            self.wake_committer.notify_one();
        }
        result
    }
}
