//! TLS, SASL and ACLs. The module `kafka` needs the broker that `scripts/test-security` starts; the rest needs none.

mod gate;
#[cfg(feature = "interop")]
mod kafka;
mod sessions;
mod settings;
mod support;
mod tokens;
