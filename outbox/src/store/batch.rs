//! Choosing the rows of the next batch.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use semel_client::Error;
use semel_producer::internal::record_size;

use super::Ledger;
use super::delayed::Room;
use super::manifest::Checkpoint;
use super::merge::{Bounds, merge};
use super::parking::screen;
use super::row::{Row, StoredRow};
use super::tables::{Control, Scan, Tables};

/// The most that `batch_rows` may be.
pub(crate) const MOST_ROWS: usize = 100_000;
/// Rows past the byte limit are read in vain, so scans start small until the size of rows is known.
pub(super) const FIRST_SCAN: usize = 64;
/// How many times more rows a scan may ask for than the one before it.
pub(super) const SCAN_GROWTH: usize = 16;
/// The database compares each row with each run that it is to leave out. The rest are dropped here.
const RUNS_LEFT_OUT: usize = 16;

pub(crate) struct Limits {
    pub rows: usize,
    pub bytes: usize,
    pub max_record_size: usize,
    /// Topics that cannot be written to, and why.
    pub unusable_topics: BTreeMap<String, String>,
}

#[derive(Debug, Default)]
pub(crate) struct Batch {
    /// In the order of publishing.
    pub rows: Vec<Row>,
    pub checkpoint: Checkpoint,
    /// Whether the scan ended at a limit.
    pub has_more: bool,
}

/// The first rows outside the open manifests, with the delayed events that are due among them, less those that it parks.
pub(super) async fn select(
    tables: &mut dyn Tables,
    ledger: &mut Ledger,
    limits: &Limits,
    control: &mut Control,
) -> Result<Batch, Error> {
    if ledger.floor.wants_writers()
        && let Some(writers) = tables.writers().await?
    {
        ledger.floor.note_writers(writers);
    }
    let room = Room { rows: ledger.expected_rows.min(limits.rows), bytes: limits.bytes };
    // The scan passes over the rows of these lanes, so they must wait for this batch, whatever has happened since.
    let mut held = ledger.due.locked.clone();
    let enqueued = read_enqueued(tables, ledger, room, limits).await?;
    let rows_read_until = enqueued.cut_at.map(|time| time.saturating_sub(1));
    let moved = ledger.due.move_due(tables, control, rows_read_until.unwrap_or(i64::MAX), room).await?;
    let (ids, next_event) = ledger.due.earliest_moved(tables, &ledger.open, room).await?;
    let events = read_moved(tables, &ids, limits).await?;

    let has_progress = moved.has_progress || held != ledger.due.locked;
    for (lane, time) in moved.held {
        held.entry(lane).and_modify(|earlier| *earlier = time.min(*earlier)).or_insert(time);
    }
    let events_read_until = moved.cut_at.into_iter().chain(next_event).min();
    let is_cut = rows_read_until.is_some() || events_read_until.is_some();
    let is_holding = !held.is_empty();
    let mut rows = merge(enqueued.rows, events, &Bounds { events_read_until, rows_read_until, held });
    if is_cut {
        let bytes = rows.iter().map(|row| record_size(&row.record)).sum::<usize>();
        let would_fit = rows.len().saturating_mul(limits.bytes).checked_div(bytes).map_or(usize::MAX, |rows| rows + 1);
        ledger.expected_rows = would_fit.min(room.rows.saturating_mul(SCAN_GROWTH));
    }
    let fitting = fitting(&rows, ledger, room);
    // What an open transaction holds back is looked at again only after a pause.
    let can_go_on = moved.has_seen_new || (has_progress && (is_cut || is_holding));
    let has_more = fitting < rows.len() || (is_cut && !rows.is_empty()) || can_go_on;
    rows.truncate(fitting);
    screen(tables, &mut rows, limits, control.has_parked).await?;
    Ok(Batch { rows, checkpoint: Checkpoint::default(), has_more })
}

/// How many of the first rows make one batch.
fn fitting(rows: &[Row], ledger: &mut Ledger, room: Room) -> usize {
    let mut bytes = 0;
    let has_room = |row: &&Row| {
        let had_room = bytes < room.bytes;
        bytes += record_size(&row.record);
        had_room
    };
    let fitting = rows.iter().take(room.rows).take_while(has_room).count();
    // Rows that were found sound go by themselves, or each new row that is rejected would hold them back again.
    let sound = ledger.last_rejected.map_or(0, |last| rows.iter().take_while(|row| row.place.precedes(last)).count());
    if sound == 0 {
        ledger.last_rejected = None;
        return fitting;
    }
    fitting.min(sound)
}

struct Enqueued {
    /// In the order of their ids.
    rows: Vec<Row>,
    /// If the scan ended at a limit, the latest time that it had come to.
    cut_at: Option<i64>,
}

/// Up to one batch of the lowest visible ids, but for those in open manifests, and those that wait for a locked event.
async fn read_enqueued(
    tables: &mut dyn Tables,
    ledger: &mut Ledger,
    room: Room,
    limits: &Limits,
) -> Result<Enqueued, Error> {
    let open = ledger.open.iter().flat_map(|manifest| manifest.ids.runs());
    let mut runs = Vec::from_iter(open.filter(|run| *run.start() >= 0).cloned());
    let oldest_open = runs.iter().map(|run| *run.start()).min();
    runs.sort_by_key(|run| Reverse(run.end() - run.start()));
    let (except, read_again) = runs.split_at(runs.len().min(RUNS_LEFT_OUT));

    // One statement must reach past the held rows: a second could show a row, and not an earlier one of its key.
    let passed_over = read_again.iter().map(|run| run.clone().count()).sum::<usize>() + 2 * ledger.held_rows;
    let (from, limit) = (ledger.floor.start(), room.rows + passed_over);
    let (mut rows, mut bytes, mut shown, mut held_rows) = (Vec::new(), 0, 0, 0);
    let (mut held, mut first_id, mut latest) = (ledger.due.locked.clone(), None, None);
    let mut take = |stored: &StoredRow<'_>| {
        shown += 1;
        if rows.len() == room.rows || bytes >= room.bytes || ledger.open.iter().any(|open| open.ids.contains(stored.id))
        {
            return;
        }
        let row = Row::read(stored);
        (first_id, latest) = (first_id.or(Some(stored.id)), latest.max(Some(stored.created)));
        let since = if held.is_empty() { None } else { row.lane().and_then(|lane| held.get_mut(&lane)) };
        if let Some(since) = since.filter(|since| **since < stored.created) {
            // The lane's later rows follow this one, whatever their times.
            (*since, held_rows) = (i64::MIN, held_rows + 1);
        } else {
            bytes += record_size(&row.record);
            rows.push(row);
        }
    };
    let scan = Scan { ids: from.max(0)..=i64::MAX, except, limit, max_record_size: limits.max_record_size };
    tables.scan(scan, &mut take).await?;

    ledger.held_rows = held_rows.min(MOST_ROWS / 2);
    ledger.floor.note_scan(from, oldest_open.into_iter().chain(first_id).min(), rows.last().map(|row| row.place.id));
    let is_cut = rows.len() == room.rows || bytes >= room.bytes || shown == limit;
    Ok(Enqueued { rows, cut_at: latest.filter(|_| is_cut) })
}

async fn read_moved(tables: &mut dyn Tables, ids: &BTreeSet<i64>, limits: &Limits) -> Result<Vec<Row>, Error> {
    let (Some(&first), Some(&last), mut rows) = (ids.first(), ids.last(), Vec::new()) else { return Ok(Vec::new()) };
    let scan =
        Scan { ids: first..=last, except: &[], limit: isize::MAX as usize, max_record_size: limits.max_record_size };
    tables.scan(scan, &mut |stored| rows.extend(ids.contains(&stored.id).then(|| Row::read(stored)))).await?;
    Ok(rows)
}
