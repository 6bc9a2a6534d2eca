//! One connection to one broker, with pipelined requests.
//!
//! A broker serves a connection's requests one at a time, so whoever makes it wait (a fetch, a join) needs their own.

mod authentication;
mod driver;
mod inbox;
mod incoming;
mod opening;
mod outgoing;
mod throttle;
mod versions;

use std::ops::RangeInclusive;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use semel_protocol::frame::{decode_response, encode_request};
use semel_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse};
use semel_protocol::{ApiKey, ErrorCode, Request};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use self::driver::{Expect, Submission};
pub(crate) use self::opening::{Opened, Opening};
pub(crate) use self::throttle::LastThrottle;
pub use self::throttle::Throttle;
pub(crate) use self::versions::Features;
use self::versions::Versions;
use crate::address::Address;
use crate::cluster::ClusterId;
use crate::error::{Error, ErrorExt, ErrorKind};
use crate::settings::Settings;

/// The newest version that Kafka 2.8 has. Later ones add nothing that is used, and would cost old brokers a round trip.
const API_VERSIONS_VERSION: i16 = 3;

/// The conditions of one request.
#[derive(Clone, Debug)]
pub struct Terms {
    deadline: Instant,
    versions: RangeInclusive<i16>,
    held: Duration,
}

impl Terms {
    /// Stops waiting at `deadline`, even if the client's request timeout has not run out.
    pub fn until(deadline: Instant) -> Self {
        Self { deadline, versions: 0..=i16::MAX, held: Duration::ZERO }
    }

    /// Uses the newest of these versions that the broker has.
    #[must_use]
    pub fn versions(self, versions: RangeInclusive<i16>) -> Self {
        Self { versions, ..self }
    }

    /// Adds to the request timeout the time for which the broker may rightly hold the request.
    #[must_use]
    pub fn held_for(self, held: Duration) -> Self {
        Self { held, ..self }
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.deadline
    }
}

/// An open connection. It closes at its first failure, after `connections_max_idle`, or when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct Connection {
    wire: Arc<Wire>,
    versions: Arc<Versions>,
    /// `None` until the client has accepted the broker as one of its cluster.
    cluster: Option<Arc<KnownCluster>>,
}

/// What the connections to one cluster share.
#[derive(Debug)]
pub(crate) struct KnownCluster {
    pub id: ClusterId,
    is_left: AtomicBool,
}

impl KnownCluster {
    pub fn new(id: ClusterId) -> Self {
        Self { id, is_left: AtomicBool::new(false) }
    }

    /// Makes its connections refuse further requests.
    pub fn leave(&self) {
        self.is_left.store(true, Ordering::Release);
    }
}

#[derive(Debug)]
struct Wire {
    address: Address,
    client_id: String,
    request_timeout: Duration,
    next_correlation_id: Arc<AtomicI32>,
    submissions: mpsc::UnboundedSender<Submission>,
}

impl Connection {
    /// Where the broker is.
    pub fn address(&self) -> &Address {
        &self.wire.address
    }

    /// The id of the broker's cluster.
    pub fn cluster_id(&self) -> ClusterId {
        self.cluster.as_ref()?.id.clone()
    }

    pub(crate) fn in_cluster(self, cluster: Arc<KnownCluster>) -> Self {
        Self { cluster: Some(cluster), ..self }
    }

    /// Fails if the client has moved to another cluster since this connection was opened.
    pub(crate) fn check_cluster(&self) -> Result<(), Error> {
        if self.cluster.as_ref().is_some_and(|cluster| cluster.is_left.load(Ordering::Acquire)) {
            return Err(
                Error::new(ErrorKind::Unavailable, "the client has moved to another cluster").on(self.address())
            );
        }
        Ok(())
    }

    /// Whether the connection has failed, or its cluster has been left. Requests sent on it fail without leaving.
    pub fn is_closed(&self) -> bool {
        self.wire.submissions.is_closed() || self.check_cluster().is_err()
    }

    /// The newest of `wanted` that both sides have.
    pub fn version<R: Request>(&self, wanted: RangeInclusive<i16>) -> Result<i16, Error> {
        self.versions.choose(R::KEY, wanted).map_err(|error| error.on(self.address()))
    }

    /// Queues a request at once, so that requests leave in the order of these calls.
    pub fn send<R: Request>(&self, request: &R, version: i16, held: Duration) -> Reply<R::Response> {
        match self.check_cluster() {
            Ok(()) => self.wire.send(request, version, held),
            Err(refusal) => self.refuse(refusal),
        }
    }

    /// Queues a request that gets no response. The reply comes when it has been written.
    pub fn send_one_way<R: Request>(&self, request: &R, version: i16) -> Reply<()> {
        let (sender, reply) = oneshot::channel();
        match self.check_cluster() {
            Ok(()) => self.wire.submit(request, version, reply, |_| Expect::Nothing(sender)),
            Err(refusal) => self.refuse(refusal),
        }
    }

    /// The reply comes when the broker has read all earlier requests.
    pub fn round_trip(&self) -> Reply<ApiVersionsResponse> {
        self.send(&ApiVersionsRequest::default(), 0, Duration::ZERO)
    }

    fn refuse<T>(&self, refusal: Error) -> Reply<T> {
        Reply { address: self.address().clone(), refusal: Some(refusal), reply: oneshot::channel().1 }
    }

    /// Sends a request and awaits its response. Dropping the future does not withdraw the request.
    pub async fn call<R: Request>(&self, request: &R, terms: Terms) -> Result<R::Response, Error> {
        let started = Instant::now();
        let reply = self.send(request, self.version::<R>(terms.versions)?, terms.held);
        let late = || Err(no_answer(R::KEY, started.elapsed()).unanswered().on(self.address()));
        timeout_at(terms.deadline, reply).await.unwrap_or_else(|_| late())
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.wire, &other.wire)
    }
}

impl Wire {
    /// Wires to one stream share their correlation ids, so that no answer can pass for another's.
    fn new(
        address: &Address,
        settings: &Settings,
        next_correlation_id: Arc<AtomicI32>,
    ) -> (Self, mpsc::UnboundedReceiver<Submission>) {
        // Unbounded in name only: each user bounds what it has in flight.
        let (submissions, other_end) = mpsc::unbounded_channel();
        let wire = Self {
            address: address.clone(),
            client_id: settings.client_id.clone(),
            request_timeout: settings.request_timeout,
            next_correlation_id,
            submissions,
        };
        (wire, other_end)
    }

    async fn ask_versions(&self) -> Result<ApiVersionsResponse, Error> {
        let request = ApiVersionsRequest {
            client_software_name: "semel".into(),
            client_software_version: env!("CARGO_PKG_VERSION").into(),
            ..Default::default()
        };
        let mut offer = self.send(&request, API_VERSIONS_VERSION, Duration::ZERO).await.map_err(Error::answered)?;
        if offer.error_code == ErrorCode::UNSUPPORTED_VERSION {
            offer = self.send(&request, 0, Duration::ZERO).await.map_err(Error::answered)?;
        }
        Error::check(offer.error_code).map(|()| offer)
    }

    fn send<R: Request>(&self, request: &R, version: i16, held: Duration) -> Reply<R::Response> {
        let (sender, reply) = oneshot::channel();
        // Decoding happens in the driver, which must learn of throttling and of nonsense even if nobody waits.
        let deliver = move |frame: Result<Bytes, Error>| {
            let response = frame.and_then(|frame| decode::<R>(frame, version));
            let throttle = response.as_ref().map(R::throttle_time_ms).map_err(Error::clone);
            let _ = sender.send(response);
            throttle.map(|millis| Duration::from_millis(millis.max(0) as u64))
        };
        let (key, patience) = (R::KEY, self.request_timeout + held);
        let expect = |correlation_id| Expect::response(key, correlation_id, patience, Box::new(deliver));
        self.submit(request, version, reply, expect)
    }

    fn submit<R: Request, T>(
        &self,
        request: &R,
        version: i16,
        reply: oneshot::Receiver<Result<T, Error>>,
        expect: impl FnOnce(i32) -> Expect,
    ) -> Reply<T> {
        let correlation_id = self.next_correlation_id.fetch_add(1, Ordering::Relaxed) & i32::MAX;
        let refusal = match encode_request(request, version, correlation_id, &self.client_id) {
            Ok(frame) => self.submissions.send(Submission { frame, expect: expect(correlation_id) }).err().map(|_| {
                Error::new(ErrorKind::Unavailable, format!("the connection closed before {} was sent", R::KEY))
            }),
            Err(error) => Some(Error::new(ErrorKind::Rejected, format!("{} cannot be sent: {error}", R::KEY))),
        };
        Reply { address: self.address.clone(), refusal, reply }
    }
}

fn decode<R: Request>(frame: Bytes, version: i16) -> Result<R::Response, Error> {
    decode_response::<R>(frame, version).map(|(_, response)| response).map_err(|error| {
        // Unavailable, because another connection or broker may do better.
        let message = format!("the response to {} v{version} is malformed: {error}", R::KEY);
        Error::new(ErrorKind::Unavailable, message).unanswered()
    })
}

fn no_answer(key: ApiKey, waited: Duration) -> Error {
    Error::new(ErrorKind::Unavailable, format!("no answer to {key} within {waited:.1?}"))
}

/// The outcome of a request that has been queued. It comes within the request timeout of the request's turn.
#[derive(Debug)]
pub struct Reply<T> {
    address: Address,
    refusal: Option<Error>,
    reply: oneshot::Receiver<Result<T, Error>>,
}

impl<T> Future for Reply<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let stopped = |_| Err(Error::new(ErrorKind::Unavailable, "the connection's task has stopped").unanswered());
        let outcome = match self.refusal.take() {
            Some(refusal) => Err(refusal),
            None => std::task::ready!(Pin::new(&mut self.reply).poll(context)).unwrap_or_else(stopped),
        };
        Poll::Ready(outcome.map_err(|error| error.on(&self.address)))
    }
}
