//! A record that has passed the checks which need no lock.

use semel_client::internal::{Environment, ErrorExt, record_parts};
use semel_client::{Error, ErrorKind, Record, Timestamp};
use tokio::time::Instant;

use crate::batch::size_alone;
use crate::partitioner::Placement;
use crate::settings::Settings;

pub(crate) struct Draft<'a> {
    pub record: &'a Record<'a>,
    pub timestamp: Timestamp,
    /// The size of a batch that holds this record alone.
    pub size: usize,
    /// Kept once chosen, so that a record which waits meets the partitioner once.
    pub(super) placement: Option<Placement>,
    /// When the record was queued, if that was before its topic was known. Its delivery timeout runs from then.
    pub(super) parked_since: Option<Instant>,
}

impl<'a> Draft<'a> {
    #[inline]
    pub fn check(record: &'a Record<'a>, settings: &Settings, environment: &Environment) -> Result<Self, Error> {
        let timestamp = record_parts(record).timestamp.unwrap_or_else(|| environment.wall_clock().now());
        let draft = Self::new(record, timestamp);
        if draft.size > settings.max_record_size.min(settings.buffer_memory) || timestamp.as_millis() < 0 {
            return Err(draft.refusal(settings));
        }
        Ok(draft)
    }

    #[inline]
    pub(super) fn new(record: &'a Record<'a>, timestamp: Timestamp) -> Self {
        let placement = record_parts(record).partition.map(Placement::Fixed);
        Self { record, timestamp, size: size_alone(record), placement, parked_since: None }
    }

    #[cold]
    fn refusal(&self, settings: &Settings) -> Error {
        let (size, millis) = (self.size, self.timestamp.as_millis());
        let fault = if size > settings.max_record_size {
            format!("takes {size} bytes, and max_record_size is {}", settings.max_record_size)
        } else if size > settings.buffer_memory {
            format!("takes {size} bytes, and buffer_memory is {}", settings.buffer_memory)
        } else {
            format!("has the timestamp {millis} ms, and Kafka takes none before the Unix epoch")
        };
        Error::new(ErrorKind::Rejected, format!("a record for the topic {:?} {fault}", self.record.topic()))
    }
}
