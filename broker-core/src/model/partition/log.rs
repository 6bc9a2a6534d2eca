//! A partition's batches, in offset order.

use std::collections::VecDeque;

use bytes::Bytes;
use semel_protocol::batch::{Batch, BatchError, BatchHeader, Batches, HEADER_LEN, RecordSpan, assign_position};
use semel_protocol::codec::{Compression, Decompressor};
use semel_protocol::{LeaderEpoch, Offset};

/// The most that one batch may decompress to.
const MAX_RECORDS_BYTES: usize = 256 << 20;

/// A batch's records, decompressed and checked.
pub(crate) fn read_records(batch: &Batch) -> Result<(Bytes, Vec<RecordSpan>), BatchError> {
    let records = batch.records(&mut Decompressor::default(), MAX_RECORDS_BYTES)?;
    let mut cursor = batch.cursor();
    let spans = std::iter::from_fn(|| cursor.next(&records)).collect::<Result<_, _>>()?;
    Ok((records, spans))
}

#[derive(Debug)]
pub(crate) struct Entry {
    pub bytes: Bytes,
    /// `None` for bytes that a test planted and that are no batch. They take one offset.
    pub header: Option<BatchHeader>,
    pub next_offset: Offset,
}

impl Entry {
    pub fn batch(&self) -> Option<Batch> {
        Batches::new(self.bytes.clone()).next()?.ok()
    }
}

/// A stretch of the log, as slices of its batches. The last may be cut short.
#[derive(Debug, Default)]
pub(crate) struct Excerpt {
    pub slices: Vec<Bytes>,
    pub len: usize,
    pub next_offset: Offset,
}

/// A record that a search by time found.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Found {
    pub offset: Offset,
    pub timestamp: i64,
}

#[derive(Debug)]
pub(crate) struct Log {
    entries: VecDeque<Entry>,
    start: Offset,
    end: Offset,
}

impl Log {
    pub fn new() -> Self {
        Self { entries: VecDeque::new(), start: Offset(0), end: Offset(0) }
    }

    pub fn start(&self) -> Offset {
        self.start
    }

    pub fn end(&self) -> Offset {
        self.end
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = &Entry> {
        self.entries.iter()
    }

    /// Gives at least a header's worth of bytes the next offsets, and returns the first.
    pub fn append(&mut self, mut bytes: Vec<u8>, header: Option<BatchHeader>, leader_epoch: LeaderEpoch) -> Offset {
        let base_offset = self.end;
        assign_position(&mut bytes, base_offset, leader_epoch);
        let header = header.map(|header| BatchHeader { base_offset, leader_epoch, ..header });
        self.end = Offset(base_offset.0 + header.map_or(0, |header| i64::from(header.last_offset_delta)) + 1);
        self.entries.push_back(Entry { bytes: bytes.into(), header, next_offset: self.end });
        base_offset
    }

    /// Reads from the batch that holds `from` up to `until`, cutting at `max_bytes` wherever that falls.
    pub fn read(&self, from: Offset, until: Offset, max_bytes: usize, at_least_one: bool) -> Excerpt {
        let mut wanted = self.entries.range(self.index_of(from)..).take_while(|e| e.next_offset <= until).peekable();
        let mut excerpt = Excerpt::default();
        let limit = match wanted.peek().map(|first| first.bytes.len()) {
            Some(first) if first <= max_bytes || at_least_one => max_bytes.max(first),
            _ => return excerpt,
        };
        for entry in wanted {
            let slice = entry.bytes.slice(..entry.bytes.len().min(limit - excerpt.len));
            excerpt.len += slice.len();
            excerpt.slices.push(slice);
            excerpt.next_offset = entry.next_offset;
            if excerpt.len == limit {
                break;
            }
        }
        excerpt
    }

    /// The first record stamped `timestamp` or later.
    pub fn find_time(&self, timestamp: i64) -> Option<Found> {
        let is_candidate = |header: BatchHeader| header.max_timestamp >= timestamp;
        self.entries.iter().filter(|entry| entry.header.is_some_and(is_candidate)).find_map(|entry| {
            let batch = entry.batch()?;
            let header = batch.header();
            let locate = |span: RecordSpan| Found {
                offset: header.offset_at(span.offset_delta),
                timestamp: header.timestamp_at(span.timestamp_delta),
            };
            let (_, spans) = read_records(&batch).ok()?;
            spans.into_iter().map(locate).find(|found| found.timestamp >= timestamp && found.offset >= self.start)
        })
    }

    pub fn max_timestamp(&self) -> Option<i64> {
        self.entries.iter().filter_map(|entry| Some(entry.header?.max_timestamp)).max()
    }

    /// Moves the start up. A batch that straddles it stays whole.
    pub fn delete_before(&mut self, offset: Offset) {
        self.start = offset.clamp(self.start, self.end);
        self.entries.drain(..self.index_of(self.start));
    }

    /// Drops the batch that holds `offset`, and all after it.
    pub fn truncate(&mut self, offset: Offset) {
        self.entries.truncate(self.index_of(offset));
        self.end = self.entries.back().map_or(self.start, |last| last.next_offset);
    }

    /// Removes every record of the batch that holds `offset`, and keeps its header. `None` if there is no such batch.
    pub fn empty_batch(&mut self, offset: Offset) -> Option<()> {
        let index = self.index_of(offset);
        let entry = self.entries.get_mut(index)?;
        let header = entry.header.filter(|header| header.base_offset <= offset)?;
        let header = BatchHeader { record_count: 0, compression: Compression::None, base_timestamp: -1, ..header };
        let mut bytes = vec![0; HEADER_LEN];
        header.seal(&mut bytes);
        (entry.bytes, entry.header) = (bytes.into(), Some(header));
        Some(())
    }

    fn index_of(&self, offset: Offset) -> usize {
        self.entries.partition_point(|entry| entry.next_offset <= offset)
    }
}
