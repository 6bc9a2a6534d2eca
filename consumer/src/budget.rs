//! The one byte budget that fetched and decompressed buffers count against.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Debug)]
pub(crate) struct Budget {
    ledger: Mutex<Ledger>,
    freed: Notify,
}

#[derive(Debug, Default)]
struct Ledger {
    limit: usize,
    used: usize,
    /// Whether a reservation was refused since bytes were last freed. Otherwise nobody needs waking.
    refused: bool,
}

impl Budget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { ledger: Mutex::new(Ledger { limit, ..Ledger::default() }), freed: Notify::new() })
    }

    pub fn limit(&self) -> usize {
        self.ledger.lock().limit
    }

    /// Lowers the limit. What is reserved already stays so.
    pub fn set_limit(&self, limit: usize) {
        self.ledger.lock().limit = limit;
    }

    /// Sets bytes aside, if they fit.
    pub fn reserve(self: &Arc<Self>, bytes: usize) -> Option<Charge> {
        let mut ledger = self.ledger.lock();
        if bytes > ledger.limit.saturating_sub(ledger.used) {
            ledger.refused = true;
            return None;
        }
        ledger.used += bytes;
        Some(Charge { budget: self.clone(), bytes })
    }

    /// Counts bytes that exist already, whether or not they fit: one batch is always admitted.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        self.ledger.lock().used += bytes;
        Charge { budget: self.clone(), bytes }
    }

    /// Completes when a refused reservation is worth trying again.
    pub async fn freed(&self) {
        self.freed.notified().await;
    }
}

/// Bytes that count against the budget until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Charge {
    /// Replaces an estimate with the real size, whether or not that fits.
    pub fn resize(&mut self, bytes: usize) {
        let mut ledger = self.budget.ledger.lock();
        ledger.used = ledger.used - self.bytes + bytes;
        if bytes < self.bytes && std::mem::take(&mut ledger.refused) {
            self.budget.freed.notify_one();
        }
        self.bytes = bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::Budget;

    #[test]
    fn a_refused_reservation_is_woken_when_bytes_are_freed() {
        let budget = Budget::new(100);
        drop(budget.reserve(100).unwrap());
        assert!(budget.freed().now_or_never().is_none());

        let mut first = budget.reserve(60).unwrap();
        assert!(budget.reserve(41).is_none());
        first.resize(59);
        assert!(budget.freed().now_or_never().is_some());
        assert!(budget.reserve(41).is_some());
    }

    #[test]
    fn an_oversized_batch_is_admitted_and_blocks_the_rest() {
        let budget = Budget::new(100);
        let oversized = budget.charge(500);
        assert!(budget.reserve(1).is_none());
        drop(oversized);
        assert!(budget.reserve(100).is_some());
    }
}
