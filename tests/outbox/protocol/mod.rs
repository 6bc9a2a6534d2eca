//! The relay's protocol. Each story is written once, and runs in memory on the paused clock and on each database.

mod crashes;
mod dropping;
mod outages;
mod reconcile;
mod shortcuts;
mod site;
mod stage;
