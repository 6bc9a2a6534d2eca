//! The task that owns a connection's stream.

use std::collections::VecDeque;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use semel_protocol::ApiKey;
use semel_protocol::wire::Encoded;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::inbox::Inbox;
use super::incoming::Incoming;
use super::no_answer;
use super::outgoing::Outgoing;
use super::throttle::{LastThrottle, Throttle};
use crate::address::Address;
use crate::environment::Transport;
use crate::error::{Error, ErrorExt, ErrorKind};
use crate::meter::{Histogram, Meter};
use crate::security::tls;
use crate::settings::Settings;

/// Hands a response to its caller, and returns the throttle time in it.
type Deliver = Box<dyn FnOnce(Result<Bytes, Error>) -> Result<Duration, Error> + Send>;

pub(super) struct Submission {
    pub frame: Encoded,
    pub expect: Expect,
}

pub(super) enum Expect {
    Response(Awaited),
    Nothing(oneshot::Sender<Result<(), Error>>),
}

impl Expect {
    pub fn response(key: ApiKey, correlation_id: i32, patience: Duration, deliver: Deliver) -> Self {
        Self::Response(Awaited { key, correlation_id, patience, deliver })
    }

    fn fail(self, error: Error) {
        match self {
            Self::Response(awaited) => drop((awaited.deliver)(Err(error))),
            Self::Nothing(written) => drop(written.send(Err(error))),
        }
    }
}

pub(super) struct Awaited {
    key: ApiKey,
    correlation_id: i32,
    patience: Duration,
    deliver: Deliver,
}

pub(super) struct Driver {
    address: Address,
    request_timeout: Duration,
    max_idle: Duration,
    inbox: Inbox,
    incoming: Incoming,
    outgoing: Outgoing,
    awaited: VecDeque<Awaited>,
    one_way: Vec<oneshot::Sender<Result<(), Error>>>,
    /// When the broker could have started on the oldest request. Time spent behind others is not held against it.
    turn_began: Instant,
    /// A throttling broker answers first and then ignores the connection (KIP-219), so writing pauses too.
    muted_until: Option<Instant>,
    throttles: Histogram,
    last_throttle: Arc<LastThrottle>,
}

impl Driver {
    pub fn new(address: Address, settings: &Settings, inbox: Inbox, last_throttle: Arc<LastThrottle>) -> Self {
        Self {
            address,
            request_timeout: settings.request_timeout,
            max_idle: settings.connections_max_idle,
            inbox,
            incoming: Incoming::new(settings.max_response_size),
            outgoing: Outgoing::default(),
            awaited: VecDeque::new(),
            one_way: Vec::new(),
            turn_began: Instant::now(),
            muted_until: None,
            throttles: Meter::of_client(settings).histogram("semel_throttle_seconds"),
            last_throttle,
        }
    }

    pub async fn run(mut self, stream: Box<dyn Transport>) {
        let Err(error) = self.exchange(stream).await else { return };
        tracing::debug!(broker = %self.address, %error, "connection closed");
        self.inbox.close();
        let sent = self.awaited.into_iter().map(Expect::Response).chain(self.one_way.into_iter().map(Expect::Nothing));
        sent.for_each(|expect| expect.fail(error.clone().unanswered()));
        while let Some(unsent) = self.inbox.next_unsent().await {
            unsent.expect.fail(error.clone());
        }
    }

    /// Returns `Ok` when every handle has been dropped.
    async fn exchange(&mut self, stream: Box<dyn Transport>) -> Result<(), Error> {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut timer = pin!(sleep_until(self.turn_began));
        loop {
            let wake_at =
                self.muted_until.unwrap_or_else(|| self.turn_began + self.patience().unwrap_or(self.max_idle));
            // A timer that is early is left to fire, which spares the timer wheel two updates for each request.
            if wake_at < timer.deadline() || timer.is_elapsed() {
                timer.as_mut().reset(wake_at);
            }
            let backlog = self.backlog();
            tokio::select! {
                biased;
                read = self.incoming.read_from(&mut reader) => self.handle_read(read)?,
                submission = self.inbox.next(backlog) => match submission? {
                    Some(submission) => self.handle_submission(submission),
                    None => return Ok(()),
                },
                written = self.outgoing.write_to(&mut writer), if self.muted_until.is_none() && self.outgoing.is_due() => {
                    written.map_err(broken)?;
                    self.handle_written();
                }
                () = &mut timer => self.handle_timer(Instant::now())?,
            }
        }
    }

    /// How long the oldest request may take, if there is one.
    fn patience(&self) -> Option<Duration> {
        let writing = || self.outgoing.is_due().then_some(self.request_timeout);
        self.awaited.front().map(|awaited| awaited.patience).or_else(writing)
    }

    /// For how long the broker may rightly leave a new request unread. `None` if it has nothing else to do.
    fn backlog(&self) -> Option<Duration> {
        let held = self.awaited.iter().map(|awaited| awaited.patience - self.request_timeout);
        held.chain(self.muted_until.map(|until| until - Instant::now())).reduce(Duration::saturating_add)
    }

    fn handle_submission(&mut self, Submission { frame, expect }: Submission) {
        if self.patience().is_none() {
            self.turn_began = Instant::now();
        }
        self.outgoing.push(frame);
        match expect {
            Expect::Response(awaited) => self.awaited.push_back(awaited),
            Expect::Nothing(written) => {
                self.incoming.discard_unawaited();
                self.one_way.push(written);
            }
        }
    }

    fn handle_written(&mut self) {
        if self.awaited.is_empty() || !self.one_way.is_empty() {
            self.turn_began = Instant::now();
        }
        if !self.outgoing.is_due() {
            self.one_way.drain(..).for_each(|written| drop(written.send(Ok(()))));
        }
    }

    fn handle_read(&mut self, read: io::Result<usize>) -> Result<(), Error> {
        if read.map_err(broken)? == 0 {
            let first_request = self.awaited.front().is_some_and(|awaited| awaited.key == ApiKey::ApiVersions);
            let hint = if first_request {
                " at once; is this a Kafka port, and does it want TLS or a client certificate?"
            } else {
                ""
            };
            return Err(Error::new(ErrorKind::Unavailable, format!("it closed the connection{hint}")));
        }
        while let Some(frame) = self.incoming.next_frame(self.awaited.front().map(|awaited| awaited.correlation_id))? {
            let Some(awaited) = self.awaited.pop_front() else { break };
            let throttle = (awaited.deliver)(Ok(frame))?;
            self.turn_began = Instant::now();
            if !throttle.is_zero() {
                tracing::debug!(broker = %self.address, ?throttle, "throttled");
                self.throttles.record(throttle);
                let until = self.turn_began + throttle;
                self.muted_until = self.muted_until.max(Some(until));
                if awaited.key == ApiKey::Produce {
                    self.last_throttle.note(Throttle { broker: self.address.clone(), length: throttle, until });
                }
            }
        }
        Ok(())
    }

    fn handle_timer(&mut self, now: Instant) -> Result<(), Error> {
        if let Some(muted_until) = self.muted_until {
            if now >= muted_until {
                (self.muted_until, self.turn_began) = (None, now);
            }
            return Ok(());
        }
        let patience = self.patience().unwrap_or(self.max_idle);
        if now < self.turn_began + patience {
            return Ok(());
        }
        let cause = match self.awaited.front() {
            Some(awaited) => return Err(no_answer(awaited.key, patience)),
            None if self.outgoing.is_due() => "it read nothing",
            None => "the connection was idle",
        };
        Err(Error::new(ErrorKind::Unavailable, format!("{cause} for {patience:.1?}")))
    }
}

fn broken(error: io::Error) -> Error {
    // Under TLS 1.3, a broker's verdict on the client's certificate comes after the handshake.
    tls::explain(&error).unwrap_or_else(|| {
        Error::new(ErrorKind::Unavailable, format!("the connection broke: {error}")).with_source(error)
    })
}
