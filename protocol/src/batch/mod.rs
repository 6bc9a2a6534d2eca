//! Record batches in format 2, the only one written since Kafka 0.11. Formats 0 and 1 are read by converting them.
//!
//! To write one, leave [`HEADER_LEN`] bytes, append each record with [`RecordFields::write`] (or their compressed
//! form), and [`BatchHeader::seal`] the whole. To read, split a partition's bytes with [`Batches`], take each batch's
//! [`Batch::records`], and walk them with a [`RecordCursor`].

mod control;
mod cursor;
mod header;
mod old_formats;
mod split;
mod varint;
mod write;

pub use control::{Marker, control_batch};
pub use cursor::{Headers, RecordCursor, RecordSpan};
pub use header::{BatchHeader, HEADER_LEN, NO_TIMESTAMP, assign_position};
pub use split::{Batch, Batches};
pub use write::{RecordFields, deltas_len, framed_len};

use crate::codec::CodecError;

/// Why bytes are not a readable batch.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message explains its variant and fields")]
pub enum BatchError {
    #[error("the batch is in message format {magic}, which is not supported")]
    UnsupportedMagic { magic: i8 },
    #[error("the batch declares a length of {length} bytes, too few for its header")]
    BadLength { length: i32 },
    #[error("the batch is corrupt: it carries the CRC {stored:#010x}, but its bytes give {computed:#010x}")]
    CrcMismatch { stored: u32, computed: u32 },
    #[error("the batch uses the unknown compression codec {id}")]
    UnknownCodec { id: u8 },
    #[error("the batch has impossible offsets: base {base_offset}, last delta {last_offset_delta}")]
    BadOffsets { base_offset: i64, last_offset_delta: i32 },
    #[error("the batch declares {declared} records, which does not match its {bytes} bytes of records")]
    CountMismatch { declared: i32, bytes: usize },
    #[error("record {index} of the batch is malformed: {cause}")]
    BadRecord { index: i32, cause: &'static str },
    #[error("a message in format {magic} is malformed: {cause}")]
    BadMessage { magic: i8, cause: &'static str },
    #[error(transparent)]
    Codec(#[from] CodecError),
}
