//! Semel's Kafka transactions.
//!
//! This crate is a part of `semel`, which is the crate to depend on.

mod builder;
mod error;
mod pipeline;
mod producer;
mod requests;
mod session;
mod transaction;

pub use builder::TransactionalProducerBuilder;
pub use error::CommitError;
pub use pipeline::Pipeline;
pub use producer::TransactionalProducer;
pub use transaction::Transaction;
