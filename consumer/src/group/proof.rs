//! Finding out whether this consumer is still the member that it believes to be.

use std::collections::BTreeMap;

use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorKind};
use tokio::sync::oneshot;
use tokio::time::timeout_at;

use crate::errors;
use crate::shared::Shared;

/// Stands for the questions that were asked before a heartbeat left. Only those can be answered by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Probe(u64);

#[derive(Debug, Default)]
pub(crate) struct Proofs {
    latest: Probe,
    waiting: BTreeMap<Probe, oneshot::Sender<()>>,
}

impl Proofs {
    fn ask(&mut self) -> oneshot::Receiver<()> {
        let (reply, answer) = oneshot::channel();
        self.latest.0 += 1;
        self.waiting.retain(|_, reply| !reply.is_closed());
        self.waiting.insert(self.latest, reply);
        answer
    }

    pub(super) fn probe(&self) -> Probe {
        self.latest
    }

    pub(super) fn confirm(&mut self, probe: Probe) {
        self.waiting.extract_if(..=probe, |_, _| true).for_each(|(_, reply)| _ = reply.send(()));
    }

    /// Tells those who wait that no proof will come.
    pub fn abandon(&mut self) {
        self.waiting.clear();
    }
}

/// Waits until the coordinator has accepted a heartbeat that was sent after this call.
pub(crate) async fn confirm_membership(shared: &Shared) -> Result<(), Error> {
    let answer = {
        let mut state = shared.lock();
        state.check_welcome()?;
        state.check_running()?;
        state.proofs.ask()
    };
    shared.doubt_membership.notify_one();
    match timeout_at(shared.cluster.deadline(), answer).await {
        Ok(Ok(())) => Ok(()),
        Ok(Err(_)) => shared.lock().check_welcome().and(Err(errors::stopped())),
        Err(_) => Err(Error::new(ErrorKind::Unavailable, "the group's coordinator has not accepted a heartbeat")),
    }
}
