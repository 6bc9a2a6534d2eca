//! A summary of what the database holds for one partition.

use std::collections::BTreeMap;

use semel_client::{Error, TopicPartition};
use semel_protocol::LeaderEpoch;

use super::floor::Floor;
use super::receipts::{OF_PARTITION, Receipt, Receipts, read_epoch};
use crate::sql::schema::LETTERS;
use crate::sql::{Cells, Sql, SqlResult};

/// Keeps a statement short, however many receipts wait behind a stuck record.
const RECEIPTS_PER_QUERY: u64 = 20_000;

pub(super) struct Stored {
    pub has_row: bool,
    pub floor: Floor,
    pub receipts: u64,
    /// How many dead letters are not published yet.
    pub letters: u64,
    /// The receipts, by leader epoch.
    pub spans: Vec<Span>,
    /// The first receipt with a timestamp.
    first_described: Option<Receipt>,
}

/// Finished offsets, up to which the log must still have a leader epoch.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub epoch: LeaderEpoch,
    /// The first record that is known to be of this very epoch, and not of an earlier one.
    pub first: Option<i64>,
    pub end: i64,
}

impl Stored {
    pub async fn read(receipts: &Receipts, partition: &TopicPartition) -> Result<Self, Error> {
        let mut session = receipts.begin_reading().await?;
        let stored = receipts.in_time(Self::select(receipts, session.sql(), partition)).await?;
        receipts.commit(session).await?;
        Ok(stored)
    }

    async fn select(receipts: &Receipts, sql: &mut dyn Sql, partition: &TopicPartition) -> SqlResult<Self> {
        let (params, name) = (receipts.params(partition), &receipts.name);
        // Receipts first: if another instance prunes them meanwhile, its floor accounts for them.
        let (spans, count) = Self::spans(receipts, sql, partition).await?;
        let first_described = match spans.iter().filter_map(|span| span.first).min() {
            Some(offset) => receipts.find(sql, partition, offset).await?,
            None => None,
        };
        let floor = Floor::read(receipts, sql, partition).await?;
        let letters = format!("SELECT count(*) FROM {} WHERE {OF_PARTITION}", name.table(LETTERS));
        Ok(Self {
            has_row: floor.is_some(),
            floor: floor.unwrap_or_default(),
            receipts: count,
            letters: sql.integer(letters, &params).await?.unwrap_or(0).cast_unsigned(),
            spans,
            first_described,
        })
    }

    /// Also counts the receipts.
    async fn spans(receipts: &Receipts, sql: &mut dyn Sql, partition: &TopicPartition) -> SqlResult<(Vec<Span>, u64)> {
        let read = |cells: &dyn Cells| {
            let end = cells.integer(2)?.saturating_add(1);
            Ok((Span { epoch: read_epoch(cells, 0)?, first: cells.maybe_integer(1)?, end }, cells.integer(3)?))
        };
        let (mut spans, mut count, mut from) = (BTreeMap::<_, Span>::new(), 0, 0);
        loop {
            let by_epoch = format!(
                "SELECT leader_epoch, min(CASE WHEN record_timestamp IS NOT NULL THEN record_offset END), \
                 max(record_offset), count(*) FROM (SELECT {} FROM {} WHERE {OF_PARTITION} AND record_offset >= {from} \
                 ORDER BY record_offset LIMIT {RECEIPTS_PER_QUERY}) semel_page GROUP BY leader_epoch",
                Receipt::COLUMNS,
                receipts.name.table(""),
            );
            let before = count;
            for (span, receipts) in sql.fetch(by_epoch, &receipts.params(partition), read).await? {
                let whole = spans.entry(span.epoch).or_insert(span);
                (whole.first, whole.end) = (whole.first.or(span.first), span.end);
                count += receipts.cast_unsigned();
                from = from.max(span.end);
            }
            if count - before < RECEIPTS_PER_QUERY {
                return Ok((spans.into_values().collect(), count));
            }
        }
    }

    pub fn has_progress(&self) -> bool {
        self.floor.offset.is_some() || self.receipts > 0
    }

    /// The spans of the receipts and of the floor that have an epoch.
    pub fn all_spans(&self) -> Vec<Span> {
        let Floor { offset, leader_epoch, last, .. } = self.floor;
        let below_floor = offset.map(|end| Span { epoch: leader_epoch, first: None, end });
        let last = last.map(|last| Span {
            epoch: last.epoch,
            first: Some(last.epoch_start),
            end: last.offset.saturating_add(1),
        });
        self.spans.iter().copied().chain(below_floor).chain(last).filter(|span| span.epoch.known().is_some()).collect()
    }

    /// A finished record that can be told from another by its timestamp.
    pub fn sample(&self) -> Option<Receipt> {
        let last = self.floor.last;
        last.map(|last| Receipt { offset: last.offset, leader_epoch: last.epoch, timestamp: Some(last.timestamp) })
            .or(self.first_described)
    }
}
