//! Choosing which batches go to which brokers now.

use std::collections::BTreeMap;

use semel_client::internal::shared_topic;
use semel_client::{BrokerId, TopicPartition};
use tokio::time::Instant;

use super::Driver;
use super::pacing::Alarm;
use crate::accumulator::{Accumulator, LaneId};
use crate::batch::BatchId;
use crate::window::Next;

/// What a batch of `size` bytes adds to a request at most.
pub(crate) fn size_in_request(size: usize, partition: &TopicPartition) -> usize {
    const FRAMING: usize = 32;
    size + partition.topic().len() + FRAMING
}

/// The batches that one broker could be sent.
#[derive(Default)]
struct Offer {
    batches: Vec<Candidate>,
    /// Whether any is due. The others ride along, since a request costs more than a batch.
    is_due: bool,
}

struct Candidate {
    id: BatchId,
    lane: LaneId,
    size: usize,
    is_queued: bool,
}

impl Driver {
    /// Fails what has run out of time or hope, and returns the lanes whose windows each have a batch to launch.
    pub(super) fn plan(
        &mut self,
        accumulator: &mut Accumulator,
        now: Instant,
        alarm: &mut Alarm,
    ) -> Vec<(BrokerId, Vec<LaneId>)> {
        let doom = accumulator.transaction.as_ref().and_then(|transaction| transaction.refusal());
        let (cluster, timeout) = (&self.cluster, self.shared.settings.delivery_timeout);
        self.active.retain(|id| {
            let (lane, queue) = (&mut self.lanes[id.0], &mut accumulator.queues[id.0]);
            if let Some(doom) = &doom {
                lane.abandon(queue, doom, &mut self.settled);
            }
            let expiry = lane.expire(queue, timeout, cluster, now, &mut self.settled);
            lane.used = now;
            lane.is_active = expiry.inspect(|expiry| alarm.by(*expiry)).is_some();
            lane.is_active
        });
        // A transaction must hear of a failure before anything more is sent in it.
        if doom.is_some() || self.settled.iter().any(|(_, result)| result.is_err()) {
            return Vec::new();
        }
        self.start_registering(accumulator);

        let mut offers = BTreeMap::<BrokerId, Offer>::new();
        for index in 0..self.active.len() {
            let identity = self.identity;
            if let Some((leader, candidate, is_due)) = self.consider(self.active[index], accumulator, now, alarm) {
                let offer = offers.entry(leader).or_default();
                offer.batches.push(candidate);
                offer.is_due |= is_due;
            }
            // Lanes were offered on the strength of the identity that has just been given up.
            if self.identity != identity {
                return self.plan(accumulator, now, alarm);
            }
        }
        let due = offers.into_iter().filter(|(_, offer)| offer.is_due);
        due.map(|(broker, offer)| (broker, self.fill_request(offer.batches, accumulator))).collect()
    }

    fn consider(
        &mut self,
        id: LaneId,
        accumulator: &Accumulator,
        now: Instant,
        alarm: &mut Alarm,
    ) -> Option<(BrokerId, Candidate, bool)> {
        let (lane, queue) = (&self.lanes[id.0], &accumulator.queues[id.0]);
        let is_stale = now >= lane.looked_up + self.cluster.settings().metadata_max_age;
        if is_stale || lane.leader.is_none() || lane.awaits_lookup.is_some() {
            self.lookups.want(shared_topic(&lane.partition));
        }
        let ripe_at = queue.oldest().map(|batch| batch.opened + self.shared.settings.linger);
        // Even a lane that is held up sets the alarm, or each new batch would rouse the driver.
        ripe_at.filter(|ripe_at| now < *ripe_at).inspect(|ripe_at| alarm.by(*ripe_at));
        if let Some(until) = lane.paused_until.filter(|until| now < *until) {
            alarm.by(until);
            return None;
        }
        if lane.awaits_lookup.is_some() || lane.is_verifying {
            return None;
        }

        let next = lane.window.next(self.identity, now);
        let (batch, size, is_due) = match next {
            Next::Nothing => return None,
            Next::Verify(stamp) => {
                let leader = lane.leader?;
                if self.can_reach(leader, now, alarm) {
                    self.start_verifying(id, leader, stamp);
                }
                return None;
            }
            Next::Resend | Next::Restamp => lane.window.oldest().map(|batch| (batch.id, batch.plain_len, true))?,
            Next::Admit => {
                let is_due = ripe_at? <= now || queue.is_oldest_full() || accumulator.is_hurried();
                queue.oldest().map(|batch| (batch.id, batch.buffer.len(), is_due))?
            }
        };
        let leader = lane.leader?;
        // Both are asked, so that a connection and an identity are obtained side by side.
        let reachable = self.can_reach(leader, now, alarm);
        let stamped = next == Next::Resend || self.can_stamp(id, now, alarm);
        let candidate = Candidate { id: batch, lane: id, size, is_queued: next == Next::Admit };
        (reachable && stamped && self.is_registered(id)).then_some((leader, candidate, is_due))
    }

    /// Takes the oldest batches first, so that no partition starves.
    fn fill_request(&mut self, mut candidates: Vec<Candidate>, accumulator: &mut Accumulator) -> Vec<LaneId> {
        candidates.sort_unstable_by_key(|candidate| candidate.id);
        let (mut lanes, mut size) = (Vec::with_capacity(candidates.len()), 0);
        for candidate in candidates {
            size += size_in_request(candidate.size, &self.lanes[candidate.lane.0].partition);
            if size > self.shared.settings.max_request_size && !lanes.is_empty() {
                break;
            }
            if candidate.is_queued
                && let Some(batch) = accumulator.queues[candidate.lane.0].take_oldest()
            {
                self.lanes[candidate.lane.0].window.admit(batch);
            }
            lanes.push(candidate.lane);
        }
        if let Some(transaction) = &mut accumulator.transaction {
            transaction.report.attempted = true;
        }
        lanes
    }
}
