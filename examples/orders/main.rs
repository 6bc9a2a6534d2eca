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
mod tripwire;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use semel::{Client, Producer, Record};

use crate::model::Order;
use crate::options::Options;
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

    let half = orders.len() / 2;
    crash::kill_halfway(&client, &site, half).await?;
    println!("Killed the processor in a transaction, after it had committed {half} invoices");

    let stranded = audit::count_in_open_transactions(&client, &site).await?;
    ensure!(stranded > 0, "the processor has left no invoice in an open transaction");
    println!("The broker still holds that transaction open; invoices that only read_uncommitted sees: {stranded}");

    println!("Starting another processor, which takes over without waiting for a timeout");
    let (invoices, mut audited) = (site.invoices.clone(), Ok(()));
    let shutdown = async { audited = audit::all_billed(&client, &site).await };
    let successor = processor::pipeline(&site.client_builder().connect().await?, &site);
    successor.run(move |order| processor::bill(order, invoices.clone()), shutdown).await?;
    audited?;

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
