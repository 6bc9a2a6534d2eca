mod metrics;
mod recorder;
mod traces;
