//! The requests on their way to a connection's driver. They wait here while its SASL session is renewed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, OptionFuture};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::Instant;

use super::Wire;
use super::authentication::Session;
use super::driver::{Expect, Submission};
use crate::error::Error;

pub(super) struct Inbox {
    submissions: UnboundedReceiver<Submission>,
    held: VecDeque<Submission>,
    renewer: Option<Renewer>,
}

pub(super) struct Renewer {
    session: Arc<Session>,
    patience: Duration,
    /// A way past the held requests, and its other end.
    wire: Arc<Wire>,
    rounds: UnboundedReceiver<Submission>,
    errand: Option<BoxFuture<'static, Result<Errand, Error>>>,
    /// How many requests without a response the broker may have yet to read.
    unconfirmed: u64,
}

/// What the held requests wait for.
enum Errand {
    Renewal,
    /// Under acks=0 nothing else keeps the client from getting a whole session ahead of the broker.
    CatchingUp,
}

impl Renewer {
    pub fn new(
        session: Arc<Session>,
        patience: Duration,
        (wire, rounds): (Wire, UnboundedReceiver<Submission>),
    ) -> Self {
        Self { session, patience, wire: Arc::new(wire), rounds, errand: None, unconfirmed: 0 }
    }

    /// What must come before a request that the broker would read at `moment`.
    fn due_at(&self, moment: Instant) -> Option<Errand> {
        let is_far_ahead = self.session.could_end_behind(self.unconfirmed);
        if self.session.is_stale_at(moment) {
            Some(Errand::Renewal)
        } else {
            is_far_ahead.then_some(Errand::CatchingUp)
        }
    }

    fn start(&mut self, errand: Errand) {
        let (session, wire, patience) = (self.session.clone(), self.wire.clone(), self.patience);
        self.unconfirmed = 0;
        self.errand = Some(Box::pin(async move {
            match errand {
                Errand::Renewal => session.authenticate(&wire, Instant::now() + patience).await?,
                Errand::CatchingUp => drop(wire.ask_versions().await?),
            }
            Ok(errand)
        }));
    }

    fn release(&mut self, held: &mut VecDeque<Submission>) -> Option<Submission> {
        held.pop_front().inspect(|next| self.unconfirmed += u64::from(matches!(next.expect, Expect::Nothing(_))))
    }
}

impl Inbox {
    pub fn new(submissions: UnboundedReceiver<Submission>, renewer: Option<Renewer>) -> Self {
        Self { submissions, held: VecDeque::new(), renewer }
    }

    /// The next request to write, or `None` when every handle has been dropped. It is cancel safe.
    ///
    /// `backlog` is for how long the broker may rightly leave a new request unread, and `None` if it is idle. Whenever
    /// that changes, this must be called anew.
    pub async fn next(&mut self, backlog: Option<Duration>) -> Result<Option<Submission>, Error> {
        let Some(renewer) = &mut self.renewer else { return Ok(self.submissions.recv().await) };
        loop {
            if renewer.errand.is_none() && !self.held.is_empty() {
                match renewer.due_at(Instant::now() + backlog.unwrap_or_default()) {
                    None => return Ok(renewer.release(&mut self.held)),
                    // With nothing in flight, a renewal that fails leaves no request in doubt.
                    Some(errand) if backlog.is_none() => renewer.start(errand),
                    Some(_) => {}
                }
            }
            tokio::select! {
                biased;
                Some(round) = renewer.rounds.recv() => return Ok(Some(round)),
                Some(done) = OptionFuture::from(renewer.errand.as_mut()) => {
                    renewer.errand = None;
                    // One request goes however short the new session is, so that renewals cannot starve them all.
                    if let Errand::Renewal = done? {
                        return Ok(renewer.release(&mut self.held));
                    }
                }
                submission = self.submissions.recv() => match submission {
                    Some(submission) => self.held.push_back(submission),
                    None => return Ok(None),
                },
            }
        }
    }

    /// Takes no more requests, though it still hands out those that it has.
    pub fn close(&mut self) {
        self.submissions.close();
    }

    pub async fn next_unsent(&mut self) -> Option<Submission> {
        match self.held.pop_front() {
            None => self.submissions.recv().await,
            held => held,
        }
    }
}
