//! Tests of the wire format. They are inside the crate because `messages!` generates their random values.

mod batch;
mod codec;
mod messages;
pub mod sample;
mod support;
