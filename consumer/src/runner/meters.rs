//! A runner's metrics.

use semel_client::internal::{Counter, Level, Meter};

pub(super) struct Meters {
    pub finished_records: Counter,
    pub handler_failures: Counter,
    pub dead_letters: Counter,
    pub pending_records: Level,
}

impl Meters {
    pub fn new(meter: &Meter) -> Self {
        Self {
            finished_records: meter.counter("semel_runner_finished_records_total"),
            handler_failures: meter.counter("semel_runner_handler_failures_total"),
            dead_letters: meter.counter("semel_runner_dead_letters_total"),
            pending_records: meter.level("semel_runner_pending_records"),
        }
    }
}
