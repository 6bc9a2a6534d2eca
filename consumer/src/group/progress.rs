//! Noticing that the application has stopped asking for records.
//!
//! Handing out a record takes no lock and reads no clock. So the application is prodded now and then, which makes its
//! next request, or the one that it is waiting in, come through the shared state.

use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorKind};
use tokio::time::{Instant, timeout};

use crate::shared::{Shared, State};

#[derive(Debug, Default)]
pub(crate) struct Pulse {
    /// Whether the application has asked for records since it was last prodded.
    pub has_asked: bool,
    /// The stall that it has yet to be told of.
    pub untold: Option<Error>,
}

/// Completes, with what to tell the application, when that has made no progress for `max_poll_interval`.
pub(crate) async fn stalled(shared: &Shared, group: &str) -> Error {
    let limit = shared.settings.max_poll_interval;
    let mut prodded = Instant::now();
    let what = loop {
        // A stall is noticed up to two of these late, and never early.
        _ = timeout(limit / 20, shared.heartbeat_due.notified()).await;
        let (mut state, now) = (shared.lock(), Instant::now());
        if state.assignment.notices.call_began().is_some_and(|began| now - began >= limit) && !state.is_closing() {
            break "the rebalance listener has not returned";
        } else if std::mem::take(&mut state.pulse.has_asked) || state.assignment.has_runner() || state.is_closing() {
            prodded = now;
            shared.prod(&mut state);
        } else if now - prodded >= limit {
            break "the application has not asked for records";
        }
    };
    let message = format!(
        "processing stalled: {what} for max_poll_interval ({limit:.1?}), so the consumer has left group {group:?} and \
         lost its partitions; it joins again now. Take smaller batches, raise the limit, or use a WorkerPool"
    );
    Error::new(ErrorKind::Stalled, message)
}

/// Completes when the application has been told of its stall, and the listener of the loss.
pub(crate) async fn wait_for_return(shared: &Shared) {
    let is_back = |state: &State| {
        (state.pulse.untold.is_none() || state.assignment.has_runner()) && state.assignment.notices.is_empty()
    };
    while !is_back(&shared.lock()) {
        shared.wake_member.notified().await;
    }
}
