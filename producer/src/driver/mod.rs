//! The producer's task, which does all of its I/O.

mod brokers;
mod exit;
mod expiry;
mod forgetting;
mod identity;
mod lane;
mod lookups;
mod meters;
mod pacing;
mod plan;
mod produce;
mod replaced;
mod settle;
mod waits;

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use semel_client::internal::{Cluster, ClusterId, Connection, Sweeps, TopicLookup};
use semel_client::{BrokerId, Error, Timestamp};
use semel_protocol::codec::Compressor;
use semel_protocol::messages::ProduceResponse;
use tokio::time::{Instant, sleep_until};

use self::brokers::Broker;
pub(crate) use self::exit::Task;
use self::lane::Lane;
pub(crate) use self::lane::PAUSE_FOR_COORDINATOR;
use self::lookups::{LookupId, Lookups};
use self::meters::Meters;
use self::pacing::{Alarm, Pacing};
pub(crate) use self::plan::size_in_request;
use self::produce::SentRequest;
use crate::accumulator::{Accumulator, LaneId, Stranded};
use crate::batch::{Identity, Sealer, Stamp};
use crate::internal::Scope;
use crate::shared::Shared;
use crate::window::Settled;

enum Event {
    LookedUp(LookupId, Vec<Arc<str>>, Result<Vec<TopicLookup>, Error>),
    Connected(BrokerId, Result<Connection, Error>),
    /// With the cluster that gave the identity.
    Identified(Result<(Identity, ClusterId), Error>),
    Verified(LaneId, Stamp, Result<(), Error>),
    /// With the serial of the transaction that the lanes were added to.
    Registered(Vec<LaneId>, Result<u64, Error>),
    /// Without a response, if none was asked for.
    Answered(SentRequest, Result<Option<ProduceResponse>, Error>),
    /// The round trip behind requests without acknowledgement has ended, in whatever way.
    CaughtUp(BrokerId),
}

/// What the driver does after looking at the accumulator.
enum Step {
    /// Sends these requests, announces what has settled, and looks again.
    Work(Vec<(BrokerId, Vec<LaneId>)>),
    Sleep(Option<Instant>),
    Stop,
}

pub(crate) struct Driver {
    shared: Arc<Shared>,
    /// The one in `shared`, until the runtime shuts down.
    cluster: Cluster,
    /// Of the cluster that `identity` and the lanes are about.
    cluster_id: ClusterId,
    sealer: Sealer,
    meters: Meters,
    /// In step with the accumulator's queues.
    lanes: Vec<Lane>,
    /// The lanes with batches, so that idle partitions cost nothing.
    active: Vec<LaneId>,
    brokers: BTreeMap<BrokerId, Broker>,
    lookups: Lookups,
    sweeps: Sweeps,
    identity: Option<Identity>,
    identifying: Pacing,
    /// The open transaction.
    scope: Option<Scope>,
    is_registering: bool,
    /// Whether the open transaction has yet to hear that its epoch cannot be used again.
    tainted: bool,
    latest_trouble: Option<Error>,
    pending: FuturesUnordered<BoxFuture<'static, Event>>,
    /// Not yet announced.
    settled: Vec<Settled>,
    stranded: Vec<Stranded>,
}

impl Driver {
    pub fn new(shared: Arc<Shared>, compressor: Compressor) -> Self {
        Self {
            sealer: Sealer::new(compressor, shared.settings.transactional_id.is_some()),
            meters: Meters::new(shared.cluster.meter()),
            cluster: shared.cluster.clone(),
            cluster_id: None,
            shared,
            lanes: Vec::new(),
            active: Vec::new(),
            brokers: BTreeMap::new(),
            lookups: Lookups::default(),
            sweeps: Sweeps::default(),
            identity: None,
            identifying: Pacing::default(),
            scope: None,
            is_registering: false,
            tainted: false,
            latest_trouble: None,
            pending: FuturesUnordered::new(),
            settled: Vec::new(),
            stranded: Vec::new(),
        }
    }

    async fn run(&mut self) {
        let shared = self.shared.clone();
        let mut timer = pin!(sleep_until(Instant::now()));
        loop {
            while let Some(Some(event)) = self.pending.next().now_or_never() {
                self.handle(event);
            }
            self.follow_cluster();
            if !self.settled.is_empty() || !self.stranded.is_empty() {
                self.announce_settled();
            }
            let expiry_cutoff = self.expiry_cutoff();
            let step = self.step(&mut shared.accumulator.lock(), expiry_cutoff, Instant::now());
            match step {
                Step::Stop => return,
                Step::Work(requests) => {
                    shared.batches_taken.notify_waiters();
                    for (broker, lanes) in requests {
                        self.send_request(broker, lanes).await;
                    }
                }
                Step::Sleep(alarm) => {
                    // A timer that is early is left to fire, which spares the timer wheel two updates for each batch.
                    if let Some(alarm) = alarm.filter(|alarm| *alarm < timer.deadline() || timer.is_elapsed()) {
                        timer.as_mut().reset(alarm);
                    }
                    tokio::select! {
                        biased;
                        Some(event) = self.pending.next() => self.handle(event),
                        () = shared.work.notified() => {}
                        () = &mut timer, if alarm.is_some() => {}
                    }
                }
            }
        }
    }

    fn handle(&mut self, event: Event) {
        let now = Instant::now();
        match event {
            Event::LookedUp(id, topics, found) => {
                self.follow_cluster();
                self.handle_lookup(id, topics, found, now);
                self.drop_moved_connections();
            }
            Event::Connected(broker, connection) => self.handle_connection(broker, connection, now),
            Event::Identified(identity) => {
                self.follow_cluster();
                self.handle_identity(identity, now);
            }
            Event::Verified(lane, stamp, verdict) => self.handle_verification(lane, stamp, verdict, now),
            Event::Registered(lanes, serial) => self.handle_registration(lanes, serial),
            Event::Answered(sent, answer) => self.handle_answer(sent, answer, now),
            Event::CaughtUp(broker) => self.brokers.entry(broker).or_default().awaits_round_trip = None,
        }
    }

    fn step(&mut self, accumulator: &mut Accumulator, expiry_cutoff: Option<Timestamp>, now: Instant) -> Step {
        self.catch_up_with(accumulator);
        if let Some(cutoff) = expiry_cutoff {
            for id in &self.active {
                let lane = &mut self.lanes[id.0];
                lane.window.note_expiry_cutoff(cutoff, lane.trouble.as_ref(), &mut self.settled);
            }
        }
        self.meters.buffer_bytes.set(accumulator.reserved_bytes() as u64);
        let (mut alarm, timeout) = (Alarm::default(), self.shared.settings.delivery_timeout);
        accumulator.expire_parked(timeout, now, &mut self.stranded);
        accumulator.inquired_topics().for_each(|topic| self.lookups.want(topic));
        let requests = self.plan(accumulator, now, &mut alarm);
        accumulator.batch_wait = self.most_troubled_batch(accumulator);
        self.start_lookups(now, &mut alarm);
        if !requests.is_empty() || !self.settled.is_empty() || !self.stranded.is_empty() {
            accumulator.alarm = Some(now);
            return Step::Work(requests);
        }

        let parked = accumulator.oldest_parked().inspect(|(_, since)| alarm.by(*since + timeout));
        let unread = self.oldest_unread(!accumulator.flushes.is_empty() || accumulator.is_closed());
        // A transaction must not end while partitions are being added to it.
        if !accumulator.flushes.is_empty() && !self.is_registering {
            let oldest_in = |id: &LaneId| {
                let sent = self.lanes[id.0].window.oldest().map(|batch| batch.id);
                sent.or(accumulator.queues[id.0].oldest().map(|batch| batch.id))
            };
            let oldest = self.active.iter().filter_map(oldest_in).chain(parked.map(|(id, _)| id)).chain(unread).min();
            accumulator.flushes.finish(oldest);
        }
        if accumulator.is_closed() && self.active.is_empty() && parked.is_none() && unread.is_none() {
            return Step::Stop;
        }
        accumulator.alarm = alarm.0;
        Step::Sleep(alarm.0)
    }

    fn catch_up_with(&mut self, accumulator: &mut Accumulator) {
        for id in accumulator.begun.drain(..) {
            if !std::mem::replace(&mut self.lanes[id.0].is_active, true) {
                self.active.push(id);
            }
        }
        accumulator.latest_trouble.clone_from(&self.latest_trouble);
        if let Some(transaction) = &mut accumulator.transaction {
            transaction.check_cluster(&self.cluster);
            transaction.report.tainted |= std::mem::take(&mut self.tainted);
            if self.scope.as_ref().is_none_or(|scope| scope.serial != transaction.scope.serial) {
                (self.identity, self.scope) = (Some(transaction.scope.identity), Some(transaction.scope.clone()));
            }
        }
    }
}
