//! Kafka's wire messages, record batches and codecs, for Semel.
