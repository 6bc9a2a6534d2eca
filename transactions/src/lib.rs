//! Semel's Kafka transactions.
