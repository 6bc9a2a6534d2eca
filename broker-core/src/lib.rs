//! An in-process Kafka cluster for tests and local development.
