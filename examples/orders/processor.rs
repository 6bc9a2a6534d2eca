//! The service: reads orders and writes invoices, in transactions that also record how far it has read.

use std::pin::pin;

use anyhow::{Context, Result};
use semel::{Batch, Client, Consumer, Error, ErrorKind, Message, Record, Transaction, TransactionalProducer};

use crate::model::{Invoice, Order};
use crate::site::Site;

const ORDERS_PER_TRANSACTION: usize = 100;

pub struct Processor {
    consumer: Consumer,
    producer: TransactionalProducer,
    output: String,
}

impl Processor {
    pub async fn start(client: &Client, site: &Site) -> Result<Self> {
        // Taking over the transactional id fences the processor that had it, and aborts what that one left open.
        // Under a new id, readers would have to wait for the old transaction to time out.
        let producer = TransactionalProducer::builder(client, &site.transactional_id).build().await?;
        let consumer = Consumer::builder(client)
            .group(&site.group)
            .subscribe([&site.orders])
            .session_timeout(site.session_timeout)
            .heartbeat_interval(site.session_timeout / 4)
            .max_batch_len(ORDERS_PER_TRANSACTION)
            .build()
            .await?;
        Ok(Self { consumer, producer, output: site.invoices.clone() })
    }

    /// Bills orders until `shutdown` ends, which interrupts no transaction.
    pub async fn run_until(mut self, shutdown: impl Future<Output = Result<()>>) -> Result<()> {
        let mut shutdown = pin!(shutdown);
        loop {
            tokio::select! {
                biased;
                result = &mut shutdown => break result?,
                orders = self.next_orders() => self.bill(&orders?).await?,
            };
        }
        self.consumer.close().await?;
        Ok(self.producer.close().await?)
    }

    pub async fn next_orders(&mut self) -> Result<Batch> {
        Ok(self.consumer.recv_batch().await?)
    }

    /// Returns how many orders were billed: all of them, or none.
    pub async fn bill(&mut self, orders: &Batch) -> Result<usize> {
        let invoices = self.invoices_for(orders)?;
        match self.commit(invoices, orders).await {
            Ok(()) => Ok(orders.len()),
            Err(error) if error.kind() == ErrorKind::Aborted => {
                eprintln!("Reading some orders again: {error}");
                self.consumer.rewind();
                Ok(0)
            }
            // Stopping is always safe: the next processor starts from whatever was committed.
            Err(error) => Err(error.into()),
        }
    }

    pub fn invoices_for(&self, orders: &Batch) -> Result<Vec<Record<'static>>> {
        let invoice_for = |message: &Message| {
            let order: Order = serde_json::from_slice(message.value().unwrap_or_default()).with_context(|| {
                format!("{} has no order at offset {}", message.topic_partition(), message.offset())
            })?;
            let invoice = serde_json::to_vec(&Invoice::for_order(&order))?;
            Ok(Record::to(self.output.clone()).key(message.key_bytes()).value(invoice))
        };
        orders.iter().map(invoice_for).collect()
    }

    async fn commit(&mut self, invoices: Vec<Record<'_>>, orders: &Batch) -> Result<(), Error> {
        let transaction = self.stage(invoices, orders).await?;
        Ok(transaction.commit().await?)
    }

    /// Puts the invoices and the orders' offsets into one transaction, so that both take effect or neither does.
    pub async fn stage(&mut self, invoices: Vec<Record<'_>>, orders: &Batch) -> Result<Transaction<'_>, Error> {
        // An early return drops the transaction, which aborts it.
        let mut transaction = self.producer.begin().await?;
        for invoice in invoices {
            transaction.send(invoice).await?;
        }
        transaction.send_offsets(orders).await?;
        Ok(transaction)
    }
}
