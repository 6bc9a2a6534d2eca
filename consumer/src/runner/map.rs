//! The commit map: which records past a committed offset are finished. It is stored as that offset's metadata.
//!
//! The text is `semel:` and then, in base64 without padding:
//!
//! | Field | Encoding |
//! |---|---|
//! | Format version, 1 | One byte |
//! | The committed offset, which is the first unfinished one | Unsigned LEB128 |
//! | Each further unfinished offset, and lastly the mark, less the number before it | Unsigned LEB128 |
//! | CRC-32 (IEEE) of the above | Four bytes, big-endian |
//!
//! Every record below the mark that is not listed is finished. Brokers mangle metadata that is not text.
//!
//! The commit's leader epoch is that of the record before the mark, which tells the finished records from any that took
//! their offsets after a truncation.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD as BASE64;
use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorKind, Offset};

const MAGIC: &str = "semel:";
const VERSION: u8 = 1;
const LONGEST_NUMBER: usize = 9;
/// The version, the committed offset and the checksum.
const FRAMING: usize = 1 + LONGEST_NUMBER + 4;

/// The records below a mark that are not finished.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CommitMap {
    /// Rising, not empty, and below the mark.
    pub(super) unfinished: Vec<Offset>,
    pub(super) mark: Offset,
}

impl CommitMap {
    /// The text that is committed.
    pub fn encode(&self) -> String {
        let (mut bytes, mut previous) = (vec![VERSION], 0);
        for offset in self.unfinished.iter().chain([&self.mark]) {
            let mut rest = (offset.0 - std::mem::replace(&mut previous, offset.0)).cast_unsigned();
            while rest >= 0x80 {
                bytes.push(rest as u8 | 0x80);
                rest >>= 7;
            }
            bytes.push(rest as u8);
        }
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        format!("{MAGIC}{}", BASE64.encode(bytes))
    }

    /// Gives `None` for metadata that Semel did not write.
    pub fn decode(committed: Offset, metadata: &str) -> Result<Option<Self>, Error> {
        let Some(text) = metadata.strip_prefix(MAGIC) else { return Ok(None) };
        let unreadable = |why| Error::new(ErrorKind::Corrupt, format!("the commit map at offset {committed} {why}"));
        let map = Self::parse(text).map_err(unreadable)?;
        match map.unfinished[0] {
            base if base == committed => Ok(Some(map)),
            base => Err(unreadable(format!("was written for offset {base}"))),
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        let bytes = BASE64.decode(text).map_err(|error| format!("is not base64: {error}"))?;
        let (body, checksum) = match (bytes.first(), bytes.split_last_chunk()) {
            (Some(version), _) if *version != VERSION => {
                return Err(format!("has format version {version}, and this release of Semel reads only {VERSION}"));
            }
            (_, Some((body @ [_, ..], checksum))) => (body, u32::from_be_bytes(*checksum)),
            _ => return Err("is cut short".into()),
        };
        if crc32fast::hash(body) != checksum {
            return Err("fails its checksum".into());
        }
        let mut unfinished = rising_offsets(&body[1..]).ok_or("holds impossible offsets")?;
        let mark = unfinished.pop().filter(|_| !unfinished.is_empty()).ok_or("lists no record")?;
        Ok(Self { unfinished, mark })
    }
}

fn rising_offsets(bytes: &[u8]) -> Option<Vec<Offset>> {
    let mut offsets = Vec::<Offset>::new();
    for number in bytes.split_inclusive(|byte| *byte < 0x80) {
        if number.len() > LONGEST_NUMBER || *number.last()? >= 0x80 {
            return None;
        }
        let delta = number.iter().rfold(0, |high, byte| high << 7 | i64::from(byte & 0x7f));
        offsets.push(Offset(match offsets.last() {
            Some(previous) => previous.0.checked_add(delta).filter(|_| delta > 0)?,
            None => delta,
        }));
    }
    Some(offsets)
}

/// Whether a map surely fits `characters`, if it lists `count` records and its mark is `span` past the first.
///
/// Each listed record is followed by one delta. No more than `span / 128` deltas can need a second byte, and so on. The
/// bound never rises as records finish.
pub(super) fn fits(count: usize, span: i64, characters: usize) -> bool {
    let longer = (1..LONGEST_NUMBER).map(|byte| count.min(usize::try_from(span >> (7 * byte)).unwrap_or(count)));
    MAGIC.len() + ((FRAMING + count + longer.sum::<usize>()) * 4).div_ceil(3) <= characters
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn map(unfinished: &[i64], mark: i64) -> CommitMap {
        CommitMap { unfinished: unfinished.iter().copied().map(Offset).collect(), mark: Offset(mark) }
    }

    /// Groups hold this text. Every later release must read it.
    #[test]
    fn version_1_stays_readable() {
        let (text, map) = ("semel:AegHAasC3JgEOCS9QQ", map(&[1000, 1001, 1300], 70_000));
        assert_eq!(CommitMap::decode(Offset(1000), text).unwrap(), Some(map.clone()));
        assert_eq!(map.encode(), text);
    }

    #[test]
    fn foreign_metadata_is_ignored_and_a_bad_map_names_its_fault() {
        assert_eq!(CommitMap::decode(Offset(5), "host-7").unwrap(), None);
        let good = map(&[5, 9], 20).encode();
        for (committed, text, fault) in [
            (6, good.as_str(), "was written for offset 5"),
            (5, &good.replace("semel:AQ", "semel:AR"), "checksum"),
            (5, "semel:Ag", "format version 2"),
            (5, "semel:", "cut short"),
            (5, "semel:!", "not base64"),
        ] {
            let error = CommitMap::decode(Offset(committed), text).unwrap_err().to_string();
            assert!(error.contains(fault), "{error}");
        }
    }

    #[test]
    fn about_3000_neighbours_or_1500_scattered_records_fit_the_default_limit() {
        assert!(fits(3000, 3000, 4096) && !fits(3100, 3100, 4096));
        assert!(fits(1450, 1_450_000, 4096) && !fits(1550, 1_550_000, 4096));
    }

    proptest! {
        #[test]
        fn a_map_comes_back_whole_and_within_its_bound(
            base in 0..1_i64 << 62,
            deltas in prop::collection::vec((0..40_u32, 1..1_i64 << 40), 1..200),
        ) {
            let mut offsets = vec![base];
            deltas.iter().for_each(|(shift, delta)| offsets.push(offsets[offsets.len() - 1] + (delta >> shift).max(1)));
            let mark = offsets.pop().unwrap();
            let text = map(&offsets, mark).encode();
            prop_assert_eq!(CommitMap::decode(Offset(base), &text).unwrap(), Some(map(&offsets, mark)));
            prop_assert!(!fits(offsets.len(), mark - base, text.len() - 1));
        }

        #[test]
        fn any_checksummed_bytes_give_an_error_or_rising_offsets(mut bytes: Vec<u8>) {
            bytes.insert(0, VERSION);
            bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
            if let Ok(CommitMap { unfinished, mark }) = CommitMap::parse(&BASE64.encode(bytes)) {
                prop_assert!(unfinished[0].0 >= 0 && unfinished.iter().chain([&mark]).is_sorted_by(|a, b| a < b));
            }
        }
    }
}
