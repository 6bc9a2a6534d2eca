//! Asking the processor for memory before it is needed.

/// The size of a cache line on the processors that take the hint.
const LINE: usize = 64;

/// Starts to load two cache lines, `ahead` bytes into `bytes` or past its end.
///
/// Each record touches a reference count, and an atomic operation waits for every cache miss before it. Batches are
/// too many and too large for the processor to foresee which lines come next. This saves 7% of the CPU when
/// producing to 600 partitions (455 against 488 ns a record, medians of six runs), and nothing measurable with six.
#[inline(always)]
#[cfg_attr(target_arch = "x86_64", allow(unsafe_code))]
pub(crate) fn prefetch(bytes: &[u8], ahead: usize) {
    for _line in [ahead, ahead + LINE].map(|offset| bytes.as_ptr().wrapping_add(offset)) {
        // SAFETY: every x86-64 processor has SSE. A prefetch is a hint that reads nothing and faults on no address.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_line.cast());
        }
    }
}
