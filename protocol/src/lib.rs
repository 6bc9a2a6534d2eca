//! Kafka's wire messages, record batches and codecs, for Semel.
//!
//! This crate does no I/O. It is a part of `semel`, which is the crate to depend on: nothing here is stable except
//! what that one re-exports.

#[macro_use]
pub mod wire;

pub mod batch;
pub mod codec;
pub mod frame;
pub mod messages;
#[cfg(any(test, feature = "sample"))]
pub mod sample;

mod api;
mod error_code;
mod ids;
mod prefetch;
mod spare;
#[cfg(test)]
mod tests;

pub use api::{ApiKey, Request};
pub use error_code::ErrorCode;
pub use ids::{BrokerId, LeaderEpoch, Offset, ProducerEpoch, ProducerId, Sequence, TopicId, Uuid};
pub use spare::Spare;

/// The most bytes that a topic's name may have.
pub const MAX_TOPIC_NAME_LEN: usize = 249;
