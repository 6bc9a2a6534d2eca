//! The producer's connections, one to each leader.

use futures::{FutureExt, TryFutureExt};
use semel_client::internal::{Connection, shared_topic};
use semel_client::{BrokerId, Error, ErrorKind};
use tokio::time::Instant;

use super::pacing::{Alarm, Pacing};
use super::{Driver, Event};
use crate::batch::BatchId;

const REQUESTS_IN_FLIGHT: usize = 5;

#[derive(Default)]
pub(super) struct Broker {
    pub connection: Option<Connection>,
    pub requests_in_flight: usize,
    /// Under `acks=0`, the oldest batch that has been sent since the last round trip began.
    pub unconfirmed: Option<BatchId>,
    /// The oldest batch ahead of the round trip that is under way.
    pub awaits_round_trip: Option<BatchId>,
    connecting: Pacing,
}

impl Driver {
    /// Whether a request can be sent to `id` now. Connects if need be.
    pub(super) fn can_reach(&mut self, id: BrokerId, now: Instant, alarm: &mut Alarm) -> bool {
        let broker = self.brokers.entry(id).or_default();
        if broker.connection.take_if(|connection| connection.is_closed()).is_some() {
            // Without acknowledgements, hanging up is a broker's only way to say that it no longer leads.
            let led = self.lanes.iter().filter(|lane| lane.leader == Some(id));
            led.for_each(|lane| self.lookups.want(shared_topic(&lane.partition)));
        }
        if broker.connection.is_none() && broker.connecting.start(now, alarm) {
            let cluster = self.cluster.clone();
            let connect = async move { Event::Connected(id, cluster.connect(id, cluster.deadline()).await) };
            self.pending.push(connect.boxed());
        }
        broker.connection.is_some() && broker.requests_in_flight < REQUESTS_IN_FLIGHT
    }

    /// The oldest batch that was sent under `acks=0`, and that its broker may have yet to read. `confirm` finds out.
    ///
    /// A socket that is closed before then is reset if the broker answers, as Event Hubs does, and loses what is unread.
    pub(super) fn oldest_unread(&mut self, confirm: bool) -> Option<BatchId> {
        for (&id, broker) in self.brokers.iter_mut().filter(|(_, it)| confirm && it.awaits_round_trip.is_none()) {
            if let (Some(oldest), Some(connection)) = (broker.unconfirmed.take(), &broker.connection) {
                broker.awaits_round_trip = Some(oldest);
                let warn = |error: &Error| tracing::warn!(%error, "records that were sent under acks=0 may be lost");
                self.pending.push(connection.round_trip().inspect_err(warn).map(move |_| Event::CaughtUp(id)).boxed());
            }
        }
        self.brokers.values().flat_map(|broker| [broker.unconfirmed, broker.awaits_round_trip]).flatten().min()
    }

    /// Lets go of connections to addresses that metadata has given to other brokers.
    pub(super) fn drop_moved_connections(&mut self) {
        for (id, broker) in &mut self.brokers {
            let address = self.cluster.address_of(*id);
            broker.connection.take_if(|open| address.is_some_and(|address| address != *open.address()));
        }
    }

    pub(super) fn handle_connection(&mut self, id: BrokerId, connection: Result<Connection, Error>, now: Instant) {
        let broker = self.brokers.entry(id).or_default();
        match connection {
            Ok(connection) => {
                broker.connecting.succeed();
                broker.connection = Some(connection);
            }
            Err(error) => {
                broker.connecting.pause(&self.cluster, now);
                let accumulator = &mut *self.shared.accumulator.lock();
                for active in &self.active {
                    let lane = &mut self.lanes[active.0];
                    if lane.leader == Some(id) {
                        lane.trouble = Some(error.clone());
                        self.lookups.want(shared_topic(&lane.partition));
                        if error.kind() != ErrorKind::Unavailable {
                            lane.abandon(&mut accumulator.queues[active.0], &error, &mut self.settled);
                        }
                    }
                }
                self.latest_trouble = Some(error);
            }
        }
    }
}
