//! Turns orders into invoices exactly once, although the processor is killed in the middle of a transaction.
//!
//! ```text
//! cargo run --example orders
//! cargo run --example orders -- examples/orders/sample.jsonl
//! cargo run --example orders -- --bootstrap localhost:9092
//! ```
//!
//! `processor.rs` is the part to copy into a service. The rest feeds it, kills it and checks its work.

mod audit;
mod crash;
mod input;
mod model;
mod options;
mod processor;
mod site;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use semel::{Client, Producer, Record};

use crate::model::Order;
use crate::options::Options;
use crate::processor::Processor;
use crate::site::Site;

#[tokio::main]
async fn main() -> ExitCode {
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run() -> Result<()> {
    let options = Options::parse()?;
    let orders = match &options.file {
        Some(path) => input::read(path)?,
        None => input::generate(),
    };
    let site = match options.bootstrap {
        Some(bootstrap) => Site::on_kafka(bootstrap),
        None => Site::embedded(),
    };
    let client = site.client_builder().connect().await?;
    site.create_topics(&client).await?;

    place(&client, &site.orders, &orders).await?;
    println!("Orders written to {}: {}", site.orders, orders.len());

    let crash = crash::kill_halfway(&site, orders.len()).await?;
    println!("Killed the processor in a transaction: committed={} uncommitted={}", crash.committed, crash.uncommitted);

    let stranded = audit::count_in_open_transactions(&client, &site).await?;
    ensure!(stranded == crash.uncommitted, "invoices in an open transaction: {stranded}, not {}", crash.uncommitted);
    println!("The broker still holds that transaction open; invoices that only read_uncommitted sees: {stranded}");

    println!("Starting another processor, which takes over within {:?}", site.session_timeout);
    let successor = Processor::start(&site.client_builder().connect().await?, &site).await?;
    successor.run_until(audit::all_billed(&client, &site)).await?;

    let verdict = audit::compare(&client, &site, &orders).await?;
    println!("Read {} with read_committed:\n{verdict}", site.invoices);
    ensure!(verdict.is_exactly_once(), "the invoices do not match the orders: {verdict:#}");
    Ok(())
}

async fn place(client: &Client, topic: &str, orders: &[Order]) -> Result<()> {
    let producer = Producer::builder(client).build().await?;
    for order in orders {
        // The key keeps a customer's orders in one partition, and so in order.
        producer.send(Record::to(topic).key(order.customer.to_string()).value(serde_json::to_vec(order)?)).await?;
    }
    // Sending only queues a record. Closing waits for all of them, and fails if any did.
    Ok(producer.close().await?)
}
