//! Semel's idempotent Kafka producer.
