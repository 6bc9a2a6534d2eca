//! Tests of the wire format.

mod batch;
mod codec;
mod messages;
mod support;
