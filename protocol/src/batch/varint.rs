//! The zigzag varints inside records. Flexible messages use a different, unsigned kind.

#[inline]
fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

#[inline]
fn unzigzag(raw: u64) -> i64 {
    (raw >> 1) as i64 ^ -((raw & 1) as i64)
}

#[inline]
pub(super) fn len(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

#[inline(always)]
pub(super) fn put(value: i64, out: &mut Vec<u8>) {
    let mut raw = zigzag(value);
    while raw >= 0x4000 {
        out.push(raw as u8 | 0x80);
        raw >>= 7;
    }
    if raw < 0x80 { out.push(raw as u8) } else { out.extend_from_slice(&[raw as u8 | 0x80, (raw >> 7) as u8]) }
}

/// `None` if the bytes end inside the number, or it does not fit 64 bits.
#[inline(always)]
pub(super) fn take_i64(bytes: &mut &[u8]) -> Option<i64> {
    let (raw, rest) = match **bytes {
        [low @ ..0x80, ref rest @ ..] => (u64::from(low), rest),
        [low, high @ ..0x80, ref rest @ ..] => (u64::from(low & 0x7f) | u64::from(high) << 7, rest),
        _ => split_long(bytes)?,
    };
    *bytes = rest;
    Some(unzigzag(raw))
}

#[inline(always)]
pub(super) fn take_i32(bytes: &mut &[u8]) -> Option<i32> {
    take_i64(bytes)?.try_into().ok()
}

fn split_long(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let mut raw = 0;
    for (index, &byte) in bytes.iter().take(10).enumerate() {
        raw |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            // A tenth byte has room for one bit.
            return (index < 9 || byte <= 1).then(|| (raw, &bytes[index + 1..]));
        }
    }
    None
}
