//! A topic's queues, and how records without a partition of their own are spread over them.

use std::sync::Arc;

use semel_protocol::batch::HEADER_LEN;

use super::queue::{LaneId, Queue};
use crate::partitioner::Placement;

pub(super) struct Topic {
    pub name: Arc<str>,
    /// Indexed by partition number.
    pub lanes: Vec<LaneId>,
    /// The lanes of partitions that the topic no longer has, from the highest down.
    pub retired: Vec<LaneId>,
    /// The lane that takes null keys, and the bytes that it has taken.
    sticky: Option<(LaneId, usize)>,
    next_in_turn: usize,
}

impl Topic {
    pub fn new(name: Arc<str>) -> Self {
        Self { name, lanes: Vec::new(), retired: Vec::new(), sticky: None, next_in_turn: 0 }
    }

    /// Stops placing records in partitions from `count` on.
    pub fn retire_from(&mut self, count: usize) {
        if count < self.lanes.len() {
            self.retired.extend(self.lanes.drain(count..).rev());
            self.sticky = None;
        }
    }

    pub fn all_lanes(&self) -> impl Iterator<Item = LaneId> {
        self.lanes.iter().chain(&self.retired).copied()
    }

    /// Gives `None` for a partition that the topic lacks. `size` is that of the record in a batch of its own.
    #[inline]
    pub fn lane(
        &mut self,
        placement: Placement,
        size: usize,
        queues: &[Queue],
        rng: &mut fastrand::Rng,
    ) -> Option<LaneId> {
        match placement {
            Placement::Fixed(partition) => self.lanes.get(usize::try_from(partition).ok()?).copied(),
            Placement::Sticky => Some(self.stick(size - HEADER_LEN, queues, rng)),
            Placement::RoundRobin => {
                let count = self.lanes.len();
                let mut turns = (self.next_in_turn..self.next_in_turn + count).map(|turn| turn % count);
                self.next_in_turn =
                    turns.find(|turn| queues[self.lanes[*turn].0].has_leader).unwrap_or(self.next_in_turn % count);
                Some(self.lanes[self.next_in_turn])
            }
        }
    }

    /// Notes that the lane which [`lane`](Self::lane) gave has taken the record.
    #[inline]
    pub fn count(&mut self, placement: Placement, size: usize) {
        match (placement, &mut self.sticky) {
            (Placement::Sticky, Some((_, taken))) => *taken += size - HEADER_LEN,
            (Placement::RoundRobin, _) => self.next_in_turn += 1,
            _ => {}
        }
    }

    /// KIP-794: moves on after a batch's worth of bytes, at the end of a batch if that comes before twice as many.
    #[inline]
    fn stick(&mut self, bytes: usize, queues: &[Queue], rng: &mut fastrand::Rng) -> LaneId {
        let stays = |(lane, taken): &(LaneId, usize)| {
            let queue = &queues[lane.0];
            // A full batch holds a little less than its size, in records counted like this.
            let has_had_its_share = *taken >= queue.batch_size - queue.batch_size / 8;
            queue.has_leader && (!has_had_its_share || (queue.has_room_for(bytes) && *taken < 2 * queue.batch_size))
        };
        let sticky = self.sticky.filter(stays).unwrap_or_else(|| (self.draw(queues, rng), 0));
        self.sticky.insert(sticky).0
    }

    /// A lane at random, the likelier the shorter its queue.
    fn draw(&self, queues: &[Queue], rng: &mut fastrand::Rng) -> LaneId {
        let any_leader = self.lanes.iter().any(|lane| queues[lane.0].has_leader);
        let usable = || self.lanes.iter().copied().filter(|lane| queues[lane.0].has_leader == any_leader);
        let longest = usable().map(|lane| queues[lane.0].len()).max().unwrap_or(0);
        let weight = |lane: LaneId| longest + 1 - queues[lane.0].len();
        let (point, mut passed) = (rng.usize(..usable().map(weight).sum::<usize>()), 0);
        let reaches_the_point = |lane: &LaneId| {
            passed += weight(*lane);
            passed > point
        };
        usable().find(reaches_the_point).expect("the point lies below the sum of the weights")
    }
}
