//! Watching and steering a relay.

use std::sync::Arc;

use parking_lot::Mutex;
use semel_consumer::Status;
use tokio::sync::Notify;

/// Watches and steers a [`Relay`](crate::Relay) from any task. Clones are alike, and dropping them changes nothing.
#[derive(Clone, Debug)]
pub struct RelayHandle(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Debug)]
pub(super) struct State {
    pub status: Status,
    pub is_paused: bool,
    pub is_stopping: bool,
    pub published: u64,
}

impl RelayHandle {
    pub(super) fn new() -> Self {
        let state = State { status: Status::Starting, is_paused: false, is_stopping: false, published: 0 };
        Self(Arc::new(Shared { state: Mutex::new(state), changed: Notify::new() }))
    }

    /// What the relay is doing now. It is [`Standby`](Status::Standby) while another replica holds the lease, and
    /// [`Stalled`](Status::Stalled) from a failure until its next success.
    pub fn status(&self) -> Status {
        self.with(|state| match state.status {
            Status::Running if state.is_paused => Status::Paused,
            _ => state.status.clone(),
        })
    }

    /// How many rows this relay has seen committed to Kafka.
    pub fn published(&self) -> u64 {
        self.with(|state| state.published)
    }

    /// Starts no further batch. The relay keeps its lease, so no other replica publishes either.
    pub fn pause(&self) {
        self.steer(|state| state.is_paused = true);
    }

    /// Ends a pause.
    pub fn resume(&self) {
        self.steer(|state| state.is_paused = false);
    }

    pub(super) fn with<T>(&self, look: impl FnOnce(&mut State) -> T) -> T {
        look(&mut self.0.state.lock())
    }

    pub(super) fn set_status(&self, status: Status) {
        self.with(|state| state.status = status);
    }

    pub(super) fn steer(&self, change: impl FnOnce(&mut State)) {
        self.with(change);
        self.0.changed.notify_one();
    }

    pub(super) async fn steered(&self) {
        self.0.changed.notified().await;
    }
}
