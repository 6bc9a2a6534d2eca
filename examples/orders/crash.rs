//! Kills a processor at the worst moment: its invoices and offsets are on the broker, and it has yet to commit them.

use std::future::pending;
use std::sync::Arc;

use anyhow::Result;
use semel::Client;
use semel::testing::Instance;
use tokio::sync::Semaphore;

use crate::site::Site;
use crate::tripwire::Tripwire;
use crate::{audit, processor};

/// Runs a processor until it has committed `half` of the orders, and kills it in its next transaction.
pub async fn kill_halfway(client: &Client, site: &Site, half: usize) -> Result<()> {
    let tripwire = Tripwire::default();
    let instance = Instance::new(tripwire.lay(site.client_builder()));
    let allowance = Arc::new(Semaphore::new(half));
    let handler = {
        let (allowance, invoices) = (allowance.clone(), site.invoices.clone());
        move |order| {
            let (allowance, billing) = (allowance.clone(), processor::bill(order, invoices.clone()));
            async move {
                // Closing the semaphore lets everyone through.
                _ = allowance.acquire().await.map(|permit| permit.forget());
                billing.await
            }
        }
    };
    let processor = instance.spawn(processor::pipeline(&instance.client(), site).run(handler, pending::<()>()));
    let about_to_commit = async {
        audit::has_billed(client, site, half).await?;
        tripwire.arm();
        allowance.close();
        tripwire.tripped().await;
        anyhow::Ok(())
    };
    tokio::select! {
        biased;
        halted = processor => halted??,
        reached = about_to_commit => reached?,
    }
    // Merely dropping the processor would abort its transaction. A kill cuts the connections first, so the brokers hear
    // no more than they would after `kill -9`.
    instance.kill().await;
    Ok(())
}
