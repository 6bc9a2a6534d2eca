//! The `semel` command. Each command has a module, and the other modules hold what commands share.

mod broker;
mod connection;
mod diagnostics;
mod flags;
mod outbox;
mod output;
mod shutdown;
mod text;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::diagnostics::LogLevel;

/// Exactly-once tools for Apache Kafka
#[derive(Parser)]
#[command(name = "semel", version)]
struct Semel {
    /// The least severe events to write to standard error
    #[arg(long, global = true, env = "SEMEL_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    #[arg(display_order = 100)]
    log_level: LogLevel,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run Kafka brokers in memory, for tests and local development
    Broker(broker::Broker),
    /// Publish and look after a SQL outbox
    #[command(subcommand)]
    Outbox(outbox::Command),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let semel = match Semel::try_parse() {
        Ok(semel) => semel,
        Err(usage) => return diagnostics::explain_usage(&usage),
    };
    diagnostics::start_log(semel.log_level);
    diagnostics::conclude(match semel.command {
        Command::Broker(broker) => broker.run().await,
        Command::Outbox(command) => command.run().await,
    })
}
