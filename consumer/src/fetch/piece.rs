//! Sorting one partition's fetched bytes into what will be handed out.

use std::collections::VecDeque;
use std::fmt::Display;

use bytes::{Buf, Bytes};
use semel_client::internal::ErrorExt;
use semel_client::{BrokerId, Error, ErrorKind, Offset};
use semel_protocol::LeaderEpoch;
use semel_protocol::batch::{Batch, BatchError, Batches};
use semel_protocol::codec::CodecError;
use semel_protocol::messages::AbortedTransaction;

use super::aborted::AbortFilter;
use crate::assignment::{Ask, EpochStart, Stop};
use crate::budget::Charge;

/// One response. Its pieces are slices of one buffer, so it is charged as a whole.
#[derive(Debug)]
pub(crate) struct Delivery {
    pub broker: BrokerId,
    pub pieces: VecDeque<Piece>,
    /// Counts the response against the budget until the reader has left it.
    pub _charge: Charge,
}

/// A stretch of one partition.
#[derive(Debug)]
pub(crate) struct Piece {
    pub ask: Ask,
    /// The first batch may hold records before this, which are not wanted.
    pub from: Offset,
    /// Only those with records for the application.
    pub batches: VecDeque<Batch>,
    /// The position after the piece. It passes markers, aborted records and what compaction has emptied.
    pub end: Offset,
    /// The leader epoch of its last batch, wanted or not.
    pub end_epoch: LeaderEpoch,
    pub stop: Option<Stop>,
    /// The leader epochs of all its batches, wanted or not, until the slot takes them.
    pub epochs: Vec<EpochStart>,
    /// The bytes of batches that were converted from old formats, and so lie outside the response.
    pub converted: usize,
}

/// A batch's first offset, and how far its piece had come before it.
#[derive(Clone, Copy)]
struct Mark {
    base: Offset,
    end: Offset,
    batches: usize,
    epochs: usize,
}

impl Piece {
    pub fn empty(ask: Ask, from: Offset, stop: Option<Stop>) -> Self {
        Self {
            ask,
            from,
            batches: VecDeque::new(),
            end: from,
            end_epoch: LeaderEpoch::NONE,
            stop,
            epochs: Vec::new(),
            converted: 0,
        }
    }

    /// Checks the batches in `records`. A partial one at the end is left for the next fetch.
    ///
    /// `limit` is how far a message in an old format may expand.
    pub fn sort(ask: Ask, from: Offset, records: &Bytes, aborted: Vec<AbortedTransaction>, limit: usize) -> Self {
        let mut piece = Self::empty(ask, from, None);
        let mut batches = Batches::new(records.clone()).with_old_formats(limit);
        let mut filter = AbortFilter::new(aborted);
        let mut previous = None;
        loop {
            let rest = &records[records.len() - batches.remaining()..];
            let Some(batch) = batches.next() else { return piece };
            let added = batch.map_err(|error| unreadable(piece.end, rest, &error)).and_then(|batch| {
                if batch.bytes().as_ptr() != rest.as_ptr() {
                    piece.converted += batch.bytes().len();
                }
                previous = Some(piece.check_place(&batch, previous, rest)?);
                piece.add(batch, &mut filter).map_err(|error| unreadable(piece.end, rest, &error))
            });
            if let Err(error) = added {
                piece.stop = Some(Stop::Unreadable(error));
                return piece;
            }
        }
    }

    /// The CRC leaves out a batch's offset, so only its neighbours can show that it is damaged.
    fn check_place(&mut self, batch: &Batch, previous: Option<Mark>, bytes: &[u8]) -> Result<Mark, Error> {
        let base = batch.header().base_offset;
        let mark = Mark { base, end: self.end, batches: self.batches.len(), epochs: self.epochs.len() };
        let Some(previous) = previous else { return Ok(mark) };
        let corrupt = |offset, bytes, cause| Err(stuck(ErrorKind::Corrupt, offset, bytes, cause));
        if self.end == self.from {
            if base <= self.from {
                return Ok(mark);
            }
            // The batch that was passed over may be the one that belongs in this gap.
            return corrupt(self.end, &[], format!("a batch goes back to offset {}", previous.base));
        }
        if base >= self.end {
            Ok(mark)
        } else if previous.base > previous.end {
            // It left a gap, and reading it would move the position past sound records.
            self.batches.truncate(previous.batches);
            self.epochs.truncate(previous.epochs);
            self.end = previous.end;
            corrupt(self.end, &[], format!("a batch at offset {} comes before one at {base}", previous.base))
        } else {
            corrupt(self.end, bytes, format!("a batch goes back to offset {base}"))
        }
    }

    fn add(&mut self, batch: Batch, filter: &mut AbortFilter) -> Result<(), BatchError> {
        let admitted = filter.admits(&batch)?;
        if batch.next_offset() > self.end {
            let epoch = batch.header().leader_epoch;
            if self.epochs.last().is_none_or(|last| last.epoch != epoch) {
                self.epochs.push(EpochStart { epoch, offset: self.end });
            }
            (self.end, self.end_epoch) = (batch.next_offset(), epoch);
            if admitted {
                self.batches.push_back(batch);
            }
        }
        Ok(())
    }

    /// Where its next record or its end is, with an epoch that lasts until there. A stop casts doubt on both.
    pub fn next_record(&self) -> Option<(Offset, LeaderEpoch)> {
        let next = self.batches.front().map(|batch| (batch.header().base_offset, batch.header().leader_epoch));
        self.stop.is_none().then(|| next.unwrap_or((self.end, self.end_epoch)))
    }

    /// Whether the position stays where it is.
    pub fn is_idle(&self) -> bool {
        self.end == self.from && self.stop.is_none()
    }
}

// Places in the header of a batch that cannot be parsed.
const MAGIC_AT: usize = 16;
const LAST_OFFSET_DELTA_AT: usize = 23;
const RECORD_COUNT_AT: usize = 57;

/// The error for a batch that stops its partition at `offset`. `batch` starts with the batch's first byte.
pub(crate) fn unreadable(offset: Offset, batch: &[u8], error: &BatchError) -> Error {
    match error {
        BatchError::Codec(CodecError::TooLarge { .. }) => {
            stuck(ErrorKind::Misconfigured, offset, batch, format_args!("{error}, which max_decompressed_size sets"))
        }
        BatchError::Codec(CodecError::Unavailable(_)) => stuck(ErrorKind::Misconfigured, offset, batch, error),
        // The damage may be in the last offset, and seeking there would skip sound batches.
        BatchError::CrcMismatch { .. } if batch.get(MAGIC_AT) == Some(&2) && !counts_agree(batch) => {
            stuck(ErrorKind::Corrupt, offset, &[], error)
        }
        _ => stuck(ErrorKind::Corrupt, offset, batch, error),
    }
}

pub(super) fn stuck(kind: ErrorKind, offset: Offset, batch: &[u8], cause: impl Display) -> Error {
    let remedy = match declared_end(batch).filter(|end| *end > offset) {
        Some(end) => format!("to skip its batch, seek to offset {end}"),
        None => "to skip it, seek past it".into(),
    };
    Error::new(kind, format!("cannot read offset {offset}: {cause}; {remedy}"))
}

/// Whether a batch's header gives it as many offsets as records, as that of any uncompacted one does.
fn counts_agree(batch: &[u8]) -> bool {
    field(batch, LAST_OFFSET_DELTA_AT).and_then(|delta| delta.checked_add(1)) == field(batch, RECORD_COUNT_AT)
}

fn field(batch: &[u8], at: usize) -> Option<i32> {
    batch.get(at..)?.try_get_i32().ok()
}

/// The offset after a batch by the word of its header, which is the word that the broker goes by too.
fn declared_end(batch: &[u8]) -> Option<Offset> {
    let base_offset = (&batch[..]).try_get_i64().ok()?;
    // Older formats start with their last offset.
    let last_offset_delta = if *batch.get(MAGIC_AT)? < 2 { 0 } else { field(batch, LAST_OFFSET_DELTA_AT)? };
    base_offset.checked_add(i64::from(last_offset_delta) + 1).map(Offset)
}
