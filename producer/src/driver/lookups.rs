//! Keeping the topics' partitions and leaders up to date.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::FutureExt;
use semel_client::Error;
use semel_client::internal::{AutoCreate, TopicLookup, TopicMetadata, shared_topic};
use tokio::time::Instant;

use super::lane::Lane;
use super::pacing::{Alarm, Pacing};
use super::{Driver, Event};
use crate::accumulator::{Accumulator, Queue};
use crate::window::Window;

/// The topics that were lately looked up, or need to be. Each has its own pace, so a missing one delays no other.
#[derive(Default)]
pub(super) struct Lookups(BTreeMap<Arc<str>, Lookup>);

#[derive(Default)]
struct Lookup {
    is_wanted: bool,
    pacing: Pacing,
}

impl Lookups {
    pub fn want(&mut self, topic: &Arc<str>) {
        let lookup = self.0.entry(topic.clone()).or_default();
        // Whoever is not helped by the answer that is on its way asks again.
        lookup.is_wanted = !lookup.pacing.is_under_way();
    }
}

impl Driver {
    pub(super) fn start_lookups(&mut self, now: Instant, alarm: &mut Alarm) {
        let cluster = &self.shared.cluster;
        let long_ago = now.checked_sub(cluster.settings().retry_backoff_max).unwrap_or(now);
        let mut topics = Vec::new();
        self.lookups.0.retain(|topic, lookup| {
            if lookup.is_wanted && lookup.pacing.start(now, alarm) {
                lookup.is_wanted = false;
                topics.push(topic.clone());
            }
            lookup.is_wanted || !lookup.pacing.is_idle_since(long_ago)
        });
        if !topics.is_empty() {
            // An attempt that ends before its sender gives up leaves a cause to report. But it serves later senders
            // too, so however impatient they are, it gets the time that reaching a broker may take.
            let (settings, limits) = (&self.shared.settings, cluster.settings());
            let before_senders = settings.max_block.min(settings.delivery_timeout) * 9 / 10;
            let patience = before_senders.max(limits.connect_timeout).min(limits.operation_timeout);
            let cluster = cluster.clone();
            let lookup = async move {
                let found = cluster.metadata(&topics, AutoCreate::Yes, now + patience).await;
                Event::LookedUp(topics, found)
            };
            self.pending.push(lookup.boxed());
        }
    }

    pub(super) fn handle_lookup(
        &mut self,
        topics: Vec<Arc<str>>,
        found: Result<Vec<TopicLookup>, Error>,
        now: Instant,
    ) {
        let shared = self.shared.clone();
        let accumulator = &mut *shared.accumulator.lock();
        self.forget_idle_topics(accumulator, now);
        let found = found.unwrap_or_else(|error| vec![Err(error); topics.len()]);
        for (topic, found) in topics.into_iter().zip(found) {
            match found {
                Ok(metadata) => self.learn(accumulator, &metadata, now),
                Err(error) => {
                    accumulator.learn_failure(&topic, &error, &mut self.stranded);
                    for id in &self.active {
                        let lane = &mut self.lanes[id.0];
                        if *shared_topic(&lane.partition) == topic {
                            lane.trouble.get_or_insert_with(|| error.clone());
                        }
                    }
                }
            }
            self.lookups.0.entry(topic).or_default().pacing.pause(&shared.cluster, now);
        }
    }

    fn learn(&mut self, accumulator: &mut Accumulator, metadata: &TopicMetadata, now: Instant) {
        let lanes = accumulator.learn(metadata, &mut self.stranded);
        let first_sequence = self.shared.settings.first_sequence;
        let lane_for = |queue: &Queue| Lane::new(queue.partition().clone(), Window::starting_at(first_sequence), now);
        self.lanes.extend(accumulator.queues[self.lanes.len()..].iter().map(lane_for));
        for (id, partition) in lanes.into_iter().zip(&metadata.partitions) {
            // The lane was a forgotten topic's.
            if self.lanes[id.0].partition != *accumulator.queues[id.0].partition() {
                self.lanes[id.0] = lane_for(&accumulator.queues[id.0]);
            }
            self.lanes[id.0].learn(metadata.id, *partition, now);
            // The topic's limit on size may have been raised too.
            accumulator.queues[id.0].batch_size = self.shared.settings.batch_size;
        }
    }
}
