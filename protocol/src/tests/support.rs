//! What the tests of batches, codecs and messages share.

use crate::codec::Compression;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

/// The same cases on every run, so that a failure repeats without a file of regressions.
pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(0x5e3e1), failure_persistence: None, ..ProptestConfig::default() }
}

/// Every codec of this build, `None` first.
pub fn codecs() -> Vec<Compression> {
    use Compression::*;
    [None, Gzip, Snappy, Lz4, Zstd].into_iter().filter(|codec| codec.is_available()).collect()
}

/// What `work` returns, and the most heap that it held at once.
pub fn with_peak_bytes<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let mut result = None;
    let peak = allocation_counter::measure(|| result = Some(work())).bytes_max;
    (result.unwrap(), peak as usize)
}

/// Bytes to overwrite, favouring those that turn a length into zero, null or something huge.
pub fn mutations() -> impl Strategy<Value = Vec<(Index, u8)>> {
    let byte = prop_oneof![any::<u8>(), Just(0), Just(1), Just(0x7f), Just(0x80), Just(0xff)];
    prop::collection::vec((any::<Index>(), byte), 1..5)
}

pub fn mutate(bytes: &mut [u8], mutations: &[(Index, u8)]) {
    for (at, byte) in mutations {
        if !bytes.is_empty() {
            *at.get_mut(bytes) = *byte;
        }
    }
}
