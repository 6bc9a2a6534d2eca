//! The inbox. Its handlers append numbers to a table, so that any loss, repeat or disorder shows.

mod batches;
mod crashes;
mod dropping;
mod failures;
mod floors;
mod handlers;
mod ids;
mod letters;
mod logs;
mod office;
mod operator;
mod redrives;
mod stuck;
mod tables;
mod writers;
