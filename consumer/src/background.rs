//! The one task that works for a consumer, from its start until it has left its group.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;

use semel_client::Error;
use tokio::sync::oneshot;

use crate::commit;
use crate::fetch::Fetcher;
use crate::group::ClassicMember;
use crate::shared::Shared;

/// Tells how closing went.
pub(crate) type Finished = oneshot::Receiver<Result<(), Error>>;

/// Starts the task. It joins the consumer's group if there are `topics` to subscribe to.
pub(crate) fn start(shared: &Arc<Shared>, topics: BTreeSet<String>) -> Finished {
    let (report, finished) = oneshot::channel();
    let running = Running(shared.clone());
    shared.cluster.environment().spawn(async move {
        let outcome = run(&running.0, topics).await;
        if let Err(Err(error)) = report.send(outcome) {
            tracing::warn!(%error, "a consumer that was dropped could not close cleanly");
        }
    });
    finished
}

async fn run(shared: &Shared, topics: BTreeSet<String>) -> Result<(), Error> {
    let group = shared.group.as_ref().filter(|_| !topics.is_empty());
    let mut member = group.map(|group| ClassicMember::new(shared, group, topics));
    // Membership outlasts the last commit, which needs it.
    tokio::select! {
        biased;
        () = commit::run_until_closed(shared) => {}
        never = take_part(member.as_mut()) => match never {},
        never = Fetcher::new(shared).run() => match never {},
    }
    let commit_failure = shared.lock().commits.take_failure();
    let left = match member {
        Some(member) => member.leave().await,
        None => Ok(()),
    };
    commit_failure.map_or(left, Err)
}

async fn take_part(member: Option<&mut ClassicMember<'_>>) -> Infallible {
    match member {
        Some(member) => member.run().await,
        None => pending().await,
    }
}

/// Releases whoever waits for the task, however it ends.
struct Running(Arc<Shared>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.update(|state| state.stop());
    }
}
