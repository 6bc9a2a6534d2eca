//! Bytes that are damaged or built to hurt give an error that names the cause, within a cap on memory.

mod batches;
mod broker;
mod cap;
mod damage;
mod decoders;
mod other_implementations;
mod responses;
mod samples;
mod schemas;
mod wiretap;
