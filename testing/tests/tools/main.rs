//! The testing tools, tested.

mod checker;
mod cluster;
mod instance;
