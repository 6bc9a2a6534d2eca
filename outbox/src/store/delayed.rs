//! Moving delayed events to the outbox when they fall due.
//!
//! They wait in a table of their own, which no scan of the outbox reads, and no relay of schema version 1 knows. A moved
//! event gets a negative id, and the time at which it fell due as its `created_at`. So it can be told from the enqueued
//! rows, and [merged](super::merge) with them by time, also after a crash or a release from parking. The control row's
//! `moved_events` counts the ids that are given out.

use std::collections::BTreeMap;

use semel_client::Error;

use super::batch::Limits;
use super::row::Lane;
use super::tables::{Control, DueEvent, Tables};

/// Far from the enqueued rows' ids, and exact as a number in JSON.
const FIRST_ID: i64 = -1_000_000_000_000_000;
/// Keeps a statement below every database's limit on parameters.
const MOST_AT_ONCE: usize = 10_000;

/// What a move did, and what it left.
#[derive(Debug, Default)]
pub(super) struct Moved {
    pub count: usize,
    /// If the move ended at a limit, the time from which due events may be left.
    pub cut_at: Option<i64>,
    /// The lanes in which an open transaction has cancelled or changed a due event, with that event's time. It may roll
    /// back, so their later events and rows must wait.
    pub held: BTreeMap<Lane, i64>,
}

/// Moves about one batch of the events that are due by `horizon`, in their order.
pub(super) async fn move_due(
    tables: &mut dyn Tables,
    control: &mut Control,
    horizon: i64,
    limits: &Limits,
) -> Result<Moved, Error> {
    let most = limits.rows.min(MOST_AT_ONCE);
    let mut due = tables.due_events(horizon, most + 1).await?;
    let mut bytes = 0_usize;
    let has_room = |event: &&DueEvent| {
        let had_room = bytes < limits.bytes;
        bytes = bytes.saturating_add(event.size);
        had_room
    };
    let fitting = due.iter().take(most).take_while(has_room).count();
    let mut moved = Moved { cut_at: due.get(fitting).map(|event| event.time), ..Moved::default() };
    due.truncate(fitting);
    if due.is_empty() {
        return Ok(moved);
    }

    let locked = tables.lock_events(&due).await?;
    let mut ids = Vec::new();
    for event in &due {
        match event.lane {
            Some(lane) if moved.held.contains_key(&lane) => {}
            _ if locked.contains(&(event.id, event.time)) => ids.push(event.id),
            lane => moved.held.extend(lane.map(|lane| (lane, event.time))),
        }
    }
    moved.count = ids.len();
    if !ids.is_empty() {
        ids.sort_unstable();
        tables.move_events(&ids.into_iter().collect(), FIRST_ID.saturating_add(control.moved_events)).await?;
        control.moved_events = control.moved_events.saturating_add(moved.count as i64);
        tables.write_control(control).await?;
    }
    Ok(moved)
}
