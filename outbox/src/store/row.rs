//! From a row of the outbox to a record.

use semel_client::internal::{check_topic_name, record_parts};
use semel_client::{Record, Timestamp};
use sha2::{Digest, Sha256};

use crate::event::ID_HEADER;
use crate::headers;

/// A reason can quote the row, and must fit its column, or the row could never be parked.
const LONGEST_REASON: usize = 1000;

/// A row as the table has it. Anybody may have written it.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs, reason = "they are the table's columns")]
pub struct StoredRow<'a> {
    pub id: i64,
    pub event_id: &'a [u8],
    pub topic: &'a [u8],
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: Option<&'a [u8]>,
    pub partition: Option<i64>,
    pub timestamp: Option<i64>,
    /// `created_at`, in milliseconds.
    pub created: i64,
    /// The row's size, if that is so large that its value and headers were left in the database.
    pub oversize: Option<i64>,
}

/// Stands for a topic and key, whose rows keep their order. It is the first eight bytes of the SHA-256 of the topic, a
/// zero byte and the key, and is stored with parked rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lane(pub i64);

impl Lane {
    pub(super) fn of(topic: &str, key: Option<&[u8]>) -> Option<Self> {
        let digest = Sha256::new().chain_update(topic).chain_update([0]).chain_update(key?).finalize();
        digest.first_chunk().map(|bytes| Self(i64::from_be_bytes(*bytes)))
    }
}

/// Where a row stands in its lane's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The row's id.
    pub id: i64,
    /// When it was enqueued, or fell due.
    pub time: i64,
}

impl Place {
    pub(super) fn was_delayed(self) -> bool {
        self.id < 0
    }

    /// Enqueued rows go by their ids among themselves. Anything else goes by time, as in a [merge](super::merge).
    pub(super) fn precedes(self, other: Self) -> bool {
        let by_time = |place: Self| (place.time, place.was_delayed(), place.id);
        if self.was_delayed() || other.was_delayed() { by_time(self) < by_time(other) } else { self.id < other.id }
    }
}

#[derive(Debug)]
pub(crate) struct Row {
    pub place: Place,
    pub record: Record<'static>,
    /// Why it cannot be published. The record then has only its topic and key.
    pub fault: Option<String>,
}

/// A row on its way to the parked ones.
#[derive(Clone, Debug)]
pub struct Parking {
    /// Which row.
    pub place: Place,
    /// `None` for a null key, which has no order to keep.
    pub lane: Option<Lane>,
    /// `None` if it only follows another.
    pub reason: Option<String>,
}

impl Row {
    pub fn read(stored: &StoredRow<'_>) -> Self {
        let bare =
            || Record::to(String::from_utf8_lossy(stored.topic).into_owned()).key(stored.key.map(<[u8]>::to_vec));
        let place = Place { id: stored.id, time: stored.created };
        match complete(bare(), stored) {
            Ok(record) => Self { place, record, fault: None },
            Err(fault) => Self { place, record: bare(), fault: Some(fault) },
        }
    }

    pub fn lane(&self) -> Option<Lane> {
        let parts = record_parts(&self.record);
        Lane::of(&parts.topic, parts.key.as_bytes())
    }

    pub fn parking(&self, mut reason: Option<String>) -> Parking {
        reason.iter_mut().for_each(|reason| reason.truncate(reason.floor_char_boundary(LONGEST_REASON)));
        Parking { place: self.place, lane: self.lane(), reason }
    }
}

fn complete(mut record: Record<'static>, stored: &StoredRow<'_>) -> Result<Record<'static>, String> {
    check_topic_name(record.topic()).map_err(|error| error.to_string())?;
    if let Some(size) = stored.oversize {
        return Err(format!("it takes {size} bytes, more than the relay's max_record_size"));
    }
    if let Some(partition) = stored.partition {
        let number = i32::try_from(partition).ok().filter(|number| *number >= 0);
        record = record.partition(number.ok_or_else(|| format!("there is no partition {partition}"))?);
    }
    if let Some(millis) = stored.timestamp {
        record = record.timestamp(Timestamp::from_millis(millis));
    }
    let headers = stored.headers.filter(|json| !json.trim_ascii().is_empty()).map(headers::decode).transpose()?;
    // A record that was copied from another event carries that one's id.
    let headers = headers.into_iter().flatten().filter(|(name, _)| name != ID_HEADER);
    record = record.value(stored.value.map(<[u8]>::to_vec)).header(ID_HEADER, stored.event_id.to_vec());
    Ok(headers.fold(record, |record, (name, value)| record.header(name, value)))
}
