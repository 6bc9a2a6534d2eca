//! A test cluster and crash-testing tools for code that uses Semel.
