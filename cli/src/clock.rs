//! How long ago the cluster's times are.

use std::time::{Duration, SystemTime};

use semel::Timestamp;

/// In whole seconds, and zero for a time that has yet to come.
pub fn age(time: Timestamp) -> Duration {
    Duration::from_secs(SystemTime::from(time).elapsed().unwrap_or_default().as_secs())
}
