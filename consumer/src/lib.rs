//! Semel's Kafka consumer.
