//! Forgetting idle topics, so that a producer that meets ever new ones does not grow.

use std::time::Duration;

use tokio::time::Instant;

use super::Driver;
use super::lane::Lane;
use crate::accumulator::Accumulator;
use crate::window::Window;

/// Java's `metadata.max.idle.ms`.
const IDLE_AFTER: Duration = Duration::from_secs(300);

impl Driver {
    /// This costs an epoch, and a lookup for each topic that returns.
    pub(super) fn forget_idle_topics(&mut self, accumulator: &mut Accumulator, now: Instant) {
        // A topic that was never found has only meters.
        let topics = accumulator.topic_count().max(self.meters.topic_count());
        // A registration that is under way names lanes.
        if !self.sweeps.is_due(topics) || self.is_registering {
            return;
        }
        let is_idle = |lane: &Lane| !lane.is_active && lane.window.is_at_rest() && now >= lane.used + IDLE_AFTER;
        // A partition that returns starts at sequence 0. Under an identity that it has seen, a broker could take that
        // for a duplicate and drop it.
        if let Some(identity) = self.identity
            && self.lanes.iter().any(|lane| is_idle(lane) && lane.window.has_used(identity))
        {
            match self.shared.settings.transactional_id {
                None => self.identity = identity.bumped(),
                // A later transaction gets a new epoch, and a later sweep forgets these.
                Some(_) => self.tainted = true,
            }
        }
        let may_go = |lane: &Lane| is_idle(lane) && self.identity.is_none_or(|current| !lane.window.has_used(current));
        for id in accumulator.forget_topics(|id| may_go(&self.lanes[id.0])) {
            self.lanes[id.0] = Lane::new(self.lanes[id.0].partition.clone(), Window::default(), now);
        }
        self.meters.forget_topics();
        self.sweeps.note_kept(accumulator.topic_count());
    }
}
