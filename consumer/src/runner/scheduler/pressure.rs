//! The bound on waiting records, and which partitions stop being read when it is reached.
//!
//! While handlers keep up or are all busy, reading simply waits for room. Holding a partition back throws away what was
//! fetched ahead for it, so that is kept for when its records sit behind stuck or slow keys while workers idle.

use std::time::Duration;

use tokio::time::Instant;

use super::Scheduler;

/// Records that have waited this long, while workers idle, are not about to make room.
pub(in crate::runner) const PATIENCE: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct Pressure {
    limit: usize,
    is_congested: bool,
    /// While reading waits, the bytes to be freed before it is worth a look.
    awaited: Option<usize>,
}

impl Pressure {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// Returns whether reading should be looked at again.
    pub fn note_freed(&mut self, bytes: usize) -> bool {
        self.awaited
            .take_if(|awaited| {
                *awaited = awaited.saturating_sub(bytes);
                *awaited == 0
            })
            .is_some()
    }
}

/// How much may be read now.
pub(in crate::runner) struct Room {
    pub bytes: usize,
    /// Whether to look again after [`PATIENCE`], even if nothing finishes.
    pub is_tight: bool,
}

impl Scheduler {
    /// Decides which partitions are held back. Those that flow may fill half of what the others leave.
    pub fn make_room(&mut self, has_idle_workers: bool, now: Instant) -> Room {
        let (limit, leeway) = (self.pressure.limit, self.leeway);
        let share = limit / (2 * self.tracks.len().max(1));
        let total: usize = self.tracks.values().map(|track| track.backlog.cost()).sum();
        self.pressure.is_congested &= total > limit / 4;

        let (mut held_back, mut any_overdue) = (0, false);
        for track in self.tracks.values_mut() {
            let cost = track.backlog.cost();
            let is_crowding = cost > share / 2 && (track.is_held_back || !track.can_start(leeway));
            track.is_held_back = self.pressure.is_congested && is_crowding;
            held_back += if track.is_held_back { cost } else { 0 };
            any_overdue |= is_crowding && track.backlog.oldest().is_some_and(|entry| now - entry.arrived >= PATIENCE);
        }
        // One record is always let in, however small the limit.
        let flow_limit = limit.saturating_sub(held_back).div_ceil(2).max((total == 0).into());
        let bytes = flow_limit.saturating_sub(total - held_back);
        let is_starved = has_idle_workers && self.rotation.is_empty();
        if bytes == 0 && is_starved && any_overdue && !self.pressure.is_congested && total > limit / 4 {
            self.pressure.is_congested = true;
            return self.make_room(has_idle_workers, now);
        }
        let is_tight = bytes == 0 || held_back > 0;
        self.pressure.awaited = is_tight.then_some(if held_back > 0 { share / 4 } else { flow_limit / 8 });
        Room { bytes: if self.pressure.is_congested { bytes.min(share.max(1)) } else { bytes }, is_tight }
    }
}
