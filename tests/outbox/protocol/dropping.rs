//! A relay that is dropped anywhere between its start and the end of its shutdown.

use semel::Status;
use semel::testing::TransactionVersion;
use semel_outbox::internal::relay_on;

use super::site::Sql;
use super::stage::{Stage, in_memory};
use crate::support::scissors::{Scissors, alive_tasks, at_steps};
use crate::support::*;

/// The relay has two batches to publish, and leaves what it has not to a successor.
async fn round(stage: &Stage, scissors: Scissors) {
    let client = scissors.client(&Kafka::embedded(stage.cluster.clone(), TransactionVersion::V2));
    // Under a new name there is no checkpoint, so each round has the same steps.
    let prefix = format!("round-{}-", stage.published());
    let relay = relay_on(stage.site.store(), &client).prefix(&prefix).batch_rows(2);
    let handle = relay.handle();
    stage.write(3).await;

    scissors.cut(relay.run(until(|| handle.published() == 3))).await.transpose().unwrap();

    assert!(matches!(handle.status(), Status::Stopped), "{handle:?}");
    drop(client);
    until(|| stage.cluster.connection_count() == 0).await;
    assert!(stage.cluster.open_transactions().is_empty());
    stage.expire_lease().await;
    stage.finish(stage.start_with(stage.site.store(), |relay| relay.prefix(&prefix))).await;
}

#[test]
fn at_each_step_in_memory() {
    in_memory(async |stage| {
        let tasks = alive_tasks();
        at_steps(1, async |scissors| {
            round(&stage, scissors).await;
            sleep(seconds(1)).await;
            assert_eq!(alive_tasks(), tasks);
        })
        .await;
    });
}

#[test]
fn at_some_steps_on_each_database() {
    async fn story<DB: TestDatabase>(db: Db<DB>, _: Kafka) {
        let stage = Stage::new(Sql { db: db.clone(), outbox: db.outbox().await }, embedded().1);
        db.at_steps(7, async |scissors| round(&stage, scissors).await).await;
    }
    on_each_database!(story);
}
