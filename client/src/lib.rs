//! Connections, metadata and the types that Semel's crates share.
