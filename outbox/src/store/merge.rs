//! The order of enqueued rows and of delayed events that have fallen due.

use std::collections::BTreeMap;

use super::row::{Lane, Row};

/// Which rows may be published now. Times are the database's, in milliseconds.
#[derive(Debug, Default)]
pub(super) struct Bounds {
    /// Due events from after this time may not have been read, so nothing later may go.
    pub events_read_until: Option<i64>,
    /// Enqueued rows from after this time may not have been read, so no later event may go.
    pub rows_read_until: Option<i64>,
    /// In each of these lanes, nothing from after its time may go.
    pub held: BTreeMap<Lane, i64>,
}

/// Puts each event before the first row of its lane that was enqueued after it fell due. The rows of a lane stay in the
/// order of their ids, even if the clock has gone back. Any start of the result is a sound batch.
pub(super) fn merge(enqueued: Vec<Row>, events: Vec<Row>, bounds: &Bounds) -> Vec<Row> {
    if events.is_empty() && bounds.events_read_until.is_none() && bounds.held.is_empty() {
        return enqueued;
    }
    let mut latest_of_lane = BTreeMap::new();
    let mut timed = Vec::new();
    for row in enqueued.into_iter().chain(events) {
        let (lane, mut time) = (row.lane(), row.place.time);
        if let Some(lane) = lane.filter(|_| !row.place.was_delayed()) {
            let latest = latest_of_lane.entry(lane).or_insert(time);
            time = time.max(*latest);
            *latest = time;
        }
        let limits = [
            bounds.events_read_until,
            bounds.rows_read_until.filter(|_| row.place.was_delayed()),
            lane.and_then(|lane| bounds.held.get(&lane).copied()),
        ];
        if limits.into_iter().flatten().all(|limit| time <= limit) {
            timed.push((time, row));
        }
    }
    // It is stable, so within a millisecond the enqueued rows come first.
    timed.sort_by_key(|(time, _)| *time);
    timed.into_iter().map(|(_, row)| row).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::row::StoredRow;

    /// Takes each row's id, key and time.
    fn rows(rows: &[(i64, &str, i64)]) -> Vec<Row> {
        let read = |&(id, key, created): &(i64, &str, i64)| {
            Row::read(&StoredRow { id, topic: b"t", key: Some(key.as_bytes()), created, ..StoredRow::default() })
        };
        rows.iter().map(read).collect()
    }

    fn merged(bounds: &Bounds) -> Vec<i64> {
        let enqueued = rows(&[(1, "a", 10), (2, "b", 40), (3, "a", 20), (4, "b", 15), (5, "a", 30)]);
        let events = rows(&[(-9, "a", 25), (-8, "a", 10), (-7, "b", 50)]);
        merge(enqueued, events, bounds).iter().map(|row| row.place.id).collect()
    }

    #[test]
    fn events_go_by_time_and_rows_keep_their_order_in_each_lane() {
        assert_eq!(merged(&Bounds::default()), [1, -8, 3, -9, 5, 2, 4, -7]);
    }

    #[test]
    fn nothing_overtakes_what_was_not_read_or_is_held() {
        assert_eq!(merged(&Bounds { events_read_until: Some(25), ..Bounds::default() }), [1, -8, 3, -9]);
        assert_eq!(merged(&Bounds { rows_read_until: Some(39), ..Bounds::default() }), [1, -8, 3, -9, 5, 2, 4]);
        let held = [(rows(&[(0, "a", 0)])[0].lane().unwrap(), 20)].into();
        assert_eq!(merged(&Bounds { held, ..Bounds::default() }), [1, -8, 3, 2, 4, -7]);
    }
}
