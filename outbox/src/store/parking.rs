//! Setting aside the rows that cannot be published, and those that would overtake them.

use std::collections::{BTreeMap, BTreeSet};

use semel_client::Error;

use super::batch::Limits;
use super::row::{Lane, Parking, Place, Row};
use super::tables::Tables;

/// Parks such rows, and takes them out of `rows`, which are in the order of publishing.
pub(super) async fn screen(
    tables: &mut dyn Tables,
    rows: &mut Vec<Row>,
    limits: &Limits,
    has_parked: bool,
) -> Result<(), Error> {
    let fault_of = |row: &Row| row.fault.as_ref().or_else(|| limits.unusable_topics.get(row.record.topic())).cloned();
    if rows.is_empty() || !(has_parked || rows.iter().any(|row| fault_of(row).is_some())) {
        return Ok(());
    }
    let lanes: Vec<_> = rows.iter().map(Row::lane).collect();
    let earlier = first_parked(tables, lanes.iter().flatten().copied().collect()).await?;
    let (mut lanes, mut stopped, mut parkings) = (lanes.into_iter(), BTreeSet::new(), Vec::new());
    rows.retain(|row| {
        let (lane, reason) = (lanes.next().flatten(), fault_of(row));
        let is_behind = |lane| {
            stopped.contains(&lane) || earlier.get(&lane).into_iter().flatten().any(|first| first.precedes(row.place))
        };
        if reason.is_none() && !lane.is_some_and(is_behind) {
            return true;
        }
        stopped.extend(lane);
        parkings.push(row.parking(reason));
        false
    });
    park(tables, &parkings).await
}

/// In each lane, the first parked row that was delayed, and the first that was not.
async fn first_parked(tables: &mut dyn Tables, lanes: BTreeSet<Lane>) -> Result<BTreeMap<Lane, Vec<Place>>, Error> {
    let mut found = tables.first_parked(&Vec::from_iter(lanes), i64::MIN).await?;
    let with_delayed = Vec::from_iter(found.iter().filter(|(_, first)| first.was_delayed()).map(|(lane, _)| *lane));
    found.extend(tables.first_parked(&with_delayed, 0).await?);
    let mut places = BTreeMap::<_, Vec<_>>::new();
    for (lane, place) in found {
        places.entry(lane).or_default().push(place);
    }
    Ok(places)
}

pub(super) async fn park(tables: &mut dyn Tables, rows: &[Parking]) -> Result<(), Error> {
    let Some(first) = rows.first() else { return Ok(()) };
    let reason = rows.iter().find_map(|row| row.reason.as_deref()).unwrap_or("an earlier row of the key is parked");
    tracing::warn!(rows = rows.len(), first = first.place.id, ?reason, "parking rows of the outbox");
    tables.copy_to_parked(rows).await?;
    tables.delete_rows(&BTreeSet::from_iter(rows.iter().map(|row| row.place.id)).into_iter().collect()).await
}
