//! Runs the real binary: on SQLite and the embedded cluster, and with the `kill-test` feature on real servers.

mod arguments;
mod broker;
mod connection;
#[cfg(feature = "kill-test")]
mod kill;
mod operator;
mod relay;
mod support;
