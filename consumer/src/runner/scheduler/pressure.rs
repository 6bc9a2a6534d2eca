//! The bound on waiting records, and which partitions stop being read when it is reached.
//!
//! While handlers keep up or are all busy, reading simply waits for room. When the memory is taken by records behind
//! stuck or slow keys while workers idle, the partitions that have most of it give their newest records back, and are
//! held back. Those records must be fetched again, so it is done only then.

use std::time::Duration;

use tokio::time::Instant;

use super::{Scheduler, Track};

/// Records that have waited this long, while workers idle, are not about to make room.
pub(in crate::runner) const PATIENCE: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct Pressure {
    limit: usize,
    /// While reading waits, the bytes to be freed before it is worth a look.
    awaited: Option<usize>,
}

impl Pressure {
    /// One record is always let in, however small the limit.
    pub fn new(limit: usize) -> Self {
        Self { limit: limit.max(1), awaited: None }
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
    /// Decides which partitions are held back.
    pub fn make_room(&mut self, has_idle_workers: bool, now: Instant) -> Room {
        let (limit, total) = (self.pressure.limit, self.waiting_bytes());
        for track in self.tracks.values_mut() {
            track.backlog.isolate_overtaken();
            track.held_back_until.take_if(|low| track.backlog.cost() <= *low || total <= limit / 4);
        }
        let is_crowded = total > limit - limit / 4;
        // Holding back the only partition that is read would make room for nobody.
        let is_contested = || self.tracks.values().filter(|track| track.wants_records()).count() > 1;
        if is_crowded && has_idle_workers && self.rotation.is_empty() && is_contested() {
            self.hold_back_largest(now);
        }

        let bytes = limit.saturating_sub(self.waiting_bytes());
        let until_release = |track: &Track| Some(track.backlog.cost().saturating_sub(track.held_back_until?));
        self.pressure.awaited =
            self.tracks.values().filter_map(until_release).chain((bytes == 0).then_some(limit / 8)).min();
        Room { bytes, is_tight: is_crowded || self.pressure.awaited.is_some() }
    }

    fn waiting_bytes(&self) -> usize {
        self.tracks.values().map(|track| track.backlog.cost()).sum()
    }

    /// Frees half of the memory. A partition is read again when it has worked off half of what it keeps.
    fn hold_back_largest(&mut self, now: Instant) {
        let cap = fair_cap(self.tracks.values().map(|track| track.backlog.cost()).collect(), self.pressure.limit / 2);
        let is_crowding = |track: &Track| track.backlog.cost() > cap && !track.is_ending();
        let is_overdue = |track: &Track| track.backlog.oldest().is_some_and(|entry| now - entry.arrived >= PATIENCE);
        if self.tracks.values().any(|track| is_crowding(track) && is_overdue(track)) {
            for track in self.tracks.values_mut().filter(|track| is_crowding(track)) {
                track.seek = track.backlog.shed(cap).or(track.seek);
                track.held_back_until = Some(cap / 2);
            }
        }
    }
}

/// The highest cap on each of `costs` that keeps their sum within `budget`.
fn fair_cap(mut costs: Vec<usize>, mut budget: usize) -> usize {
    costs.sort_unstable();
    for (index, cost) in costs.iter().enumerate() {
        let even_share = budget / (costs.len() - index);
        if *cost > even_share {
            return even_share;
        }
        budget -= cost;
    }
    usize::MAX
}

#[cfg(test)]
mod tests {
    use super::fair_cap;

    #[test]
    fn small_backlogs_keep_what_they_have_and_large_ones_share_the_rest() {
        assert_eq!(fair_cap(vec![500, 0, 10, 90], 100), 45);
        assert_eq!(fair_cap(vec![30, 70], 100), usize::MAX);
    }
}
