//! Choosing the rows of the next batch.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use semel_client::Error;
use semel_producer::internal::record_size;

use super::Ledger;
use super::delayed::move_due;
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
    let (from, wanted) = (ledger.floor.start(), ledger.expected_rows.min(limits.rows));
    let enqueued = read(tables, ledger, from.max(0)..=i64::MAX, wanted, limits).await?;
    let open_ids = ledger.open.iter().flat_map(|manifest| manifest.ids.runs()).map(|run| *run.start());
    let oldest = open_ids.filter(|id| *id >= 0).chain(enqueued.rows.first().map(|row| row.place.id)).min();
    ledger.floor.note_scan(from, oldest, enqueued.rows.last().map(|row| row.place.id));

    // Both times are from before the scan, so it has seen each row that was committed before an event of this time.
    let rows_read_until = enqueued.cut_at().map(|time| time.saturating_sub(1));
    let horizon = rows_read_until.unwrap_or(control.now.max(enqueued.latest().unwrap_or(i64::MIN)));
    let moved = move_due(tables, control, horizon, limits).await?;
    // A glance from the lowest id finds a row that was given a negative one by hand.
    let events = if ledger.may_have_moved_events || moved.count > 0 || (from < 0 && enqueued.rows.is_empty()) {
        read(tables, ledger, i64::MIN..=-1, wanted, limits).await?
    } else {
        Read::default()
    };
    ledger.may_have_moved_events = !events.rows.is_empty();

    let events_read_until = moved.cut_at.into_iter().chain(events.cut_at()).min();
    let is_cut = enqueued.is_cut || events_read_until.is_some();
    let mut rows = merge(enqueued.rows, events.rows, &Bounds { events_read_until, rows_read_until, held: moved.held });
    // Rows that are held back are looked at again only after a pause.
    let has_progress = !rows.is_empty() || moved.count > 0;
    let fitting = fitting(&rows, ledger, wanted, limits);
    let has_more = has_progress && (is_cut || fitting < rows.len());
    rows.truncate(fitting);
    screen(tables, &mut rows, limits, control.has_parked).await?;
    Ok(Batch { rows, checkpoint: Checkpoint::default(), has_more })
}

/// How many of the first rows make one batch.
fn fitting(rows: &[Row], ledger: &mut Ledger, wanted: usize, limits: &Limits) -> usize {
    let mut bytes = 0;
    let has_room = |row: &&Row| {
        let had_room = bytes < limits.bytes;
        bytes += record_size(&row.record);
        had_room
    };
    let fitting = rows.iter().take(wanted).take_while(has_room).count();
    // Rows that were found sound go by themselves, or each new row that is rejected would hold them back again.
    let sound = ledger.last_rejected.map_or(0, |last| rows.iter().take_while(|row| row.place.precedes(last)).count());
    if sound == 0 {
        ledger.last_rejected = None;
        return fitting;
    }
    fitting.min(sound)
}

#[derive(Default)]
struct Read {
    /// In the order of their ids.
    rows: Vec<Row>,
    /// Whether it ended at a limit.
    is_cut: bool,
}

impl Read {
    fn latest(&self) -> Option<i64> {
        self.rows.iter().map(|row| row.place.time).max()
    }

    fn cut_at(&self) -> Option<i64> {
        self.latest().filter(|_| self.is_cut)
    }
}

/// Up to one batch of the lowest visible `ids` outside the open manifests.
async fn read(
    tables: &mut dyn Tables,
    ledger: &mut Ledger,
    ids: RangeInclusive<i64>,
    wanted: usize,
    limits: &Limits,
) -> Result<Read, Error> {
    let open = ledger.open.iter().flat_map(|manifest| manifest.ids.runs());
    let mut runs = Vec::from_iter(open.filter(|run| ids.start() <= run.end() && run.start() <= ids.end()).cloned());
    runs.sort_by_key(|run| Reverse(run.end() - run.start()));
    let (except, read_again) = runs.split_at(runs.len().min(RUNS_LEFT_OUT));

    let limit = wanted + read_again.iter().map(|run| run.clone().count()).sum::<usize>();
    let (mut rows, mut bytes) = (Vec::new(), 0);
    let mut take = |stored: &StoredRow<'_>| {
        if rows.len() < wanted && bytes < limits.bytes && !ledger.open.iter().any(|open| open.ids.contains(stored.id)) {
            let row = Row::read(stored);
            bytes += record_size(&row.record);
            rows.push(row);
        }
    };
    tables.scan(Scan { ids, except, limit, max_record_size: limits.max_record_size }, &mut take).await?;

    let is_cut = rows.len() == wanted || bytes >= limits.bytes;
    if is_cut {
        let would_fit = rows.len().saturating_mul(limits.bytes) / bytes.max(1) + 1;
        ledger.expected_rows = would_fit.min(wanted.saturating_mul(SCAN_GROWTH));
    }
    Ok(Read { rows, is_cut })
}
