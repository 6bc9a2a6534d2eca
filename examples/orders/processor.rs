//! The service: turns each order into its invoice. The pipeline writes those, and its progress, in transactions.

use std::time::Duration;

use semel::{Client, Failure, Message, Pipeline, Record};

use crate::model::{Invoice, Order};
use crate::site::Site;

pub fn pipeline(client: &Client, site: &Site) -> Pipeline {
    Pipeline::new(client, &site.group)
        .input([&site.orders])
        // A successor with the same instance id gets the partitions at once, and aborts what was left open. Without
        // one, it would wait for the session and the transaction to time out.
        .consumer(|consumer| consumer.instance_id("processor-0"))
        .transaction_timeout(Duration::from_secs(60))
}

/// Customers are billed in parallel, and each one's orders in turn.
pub async fn bill(message: Message, invoices: String) -> Result<Vec<Record<'static>>, Failure> {
    // Trying again would not help with this. Other errors are transient, and retried.
    let order: Order = serde_json::from_slice(message.value().unwrap_or_default()).map_err(Failure::permanent)?;
    let invoice = serde_json::to_vec(&Invoice::for_order(&order))?;
    Ok(vec![Record::to(invoices).key(message.key_bytes()).value(invoice)])
}
