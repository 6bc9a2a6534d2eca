//! A replica is killed, or overtaken, at each step that it takes in the database and in Kafka.

use std::sync::Arc;

use semel::testing::Fault;
use semel::{Relay, Status};
use semel_outbox::internal::{Step, Work};

use super::stage::{Gate, Stage, on_each_store};
use crate::support::*;

#[derive(Clone, Copy, Debug)]
enum Point {
    Database(Step),
    /// The request is under way, and arrives after the takeover.
    Request(Api),
    /// The request has had its effect.
    Response(Api),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Killed,
    /// The step waits until another replica has taken over. `outages` has one that waits with the lock.
    Overtaken,
}

enum Trap {
    Gate(Arc<Gate>),
    Fault(Fault),
}

impl Trap {
    fn is_sprung(&self) -> bool {
        match self {
            Self::Gate(gate) => gate.is_reached(),
            Self::Fault(fault) => fault.hits() > 0,
        }
    }

    fn open(&self) {
        match self {
            Self::Gate(gate) => gate.open(),
            Self::Fault(fault) => fault.lift(),
        }
    }
}

/// Has a replica relay two batches, and strikes at its `nth` visit to `point`. Returns whether there was one.
async fn strike(stage: &Stage, point: Point, nth: usize, fate: Fate) -> bool {
    println!("{fate:?} at visit {nth} to {point:?}");
    // Under a new name there is no checkpoint, so the steps include the first commit of one.
    let prefix = format!("round-{}-", stage.published());
    let named = |relay: Relay| relay.prefix(&prefix);
    stage.write(3).await;
    let fault = |api| stage.cluster.next(api).after(nth);
    let (store, trap) = match point {
        Point::Database(step) => {
            let (store, gate) = stage.gate(step, nth);
            (store, Trap::Gate(gate))
        }
        Point::Request(api) => (stage.site.store(), Trap::Fault(fault(api).hold_request())),
        Point::Response(api) => (stage.site.store(), Trap::Fault(fault(api).hold_response())),
    };
    let victim = stage.start_with(store, named);
    eventually(async || trap.is_sprung() || stage.site.backlog().await == 0).await;
    if !trap.is_sprung() {
        trap.open();
        stage.finish(victim).await;
        return false;
    }

    if fate == Fate::Killed {
        victim.instance.kill().await;
    }
    stage.write(1).await;
    stage.expire_lease().await;
    let successor = stage.start_with(stage.site.store(), named);
    successor.runs().await;
    trap.open();
    stage.write(1).await;
    stage.drained().await;
    if fate == Fate::Overtaken {
        victim.reaches(|status| !matches!(status, Status::Starting)).await;
        victim.stop().await;
    }
    stage.finish(successor).await;
    true
}

/// Returns how many visits there were.
async fn strike_each_visit(stage: &Stage, point: Point, fate: Fate) -> usize {
    let mut visits = 0;
    while strike(stage, point, visits, fate).await {
        visits += 1;
    }
    visits
}

async fn at_each_database_step(stage: &Stage, fate: Fate) {
    assert!(strike_each_visit(stage, Point::Database(Step::Begin), fate).await >= 5);
    for (work, least) in [(Work::Lease, 1), (Work::Reconcile, 1), (Work::Open, 2), (Work::Settle, 1)] {
        assert!(strike_each_visit(stage, Point::Database(Step::Committed(work)), fate).await >= least);
        if fate == Fate::Killed {
            assert!(strike_each_visit(stage, Point::Database(Step::Commit(work)), fate).await >= least);
        }
    }
}

async fn at_each_exchange(stage: &Stage, point: fn(Api) -> Point, fate: Fate) {
    let apis = [
        (Api::InitProducerId, 1),
        (Api::OffsetFetch, 1),
        // Transaction version 2 does without these two.
        (Api::AddOffsetsToTxn, 0),
        (Api::AddPartitionsToTxn, 0),
        (Api::TxnOffsetCommit, 3),
        (Api::Produce, 2),
        (Api::EndTxn, 3),
    ];
    for (api, least) in apis {
        assert!(strike_each_visit(stage, point(api), fate).await >= least);
    }
}

#[test]
fn a_kill_at_any_step_in_the_database_changes_nothing() {
    async fn story(stage: Stage) {
        at_each_database_step(&stage, Fate::Killed).await;
    }
    on_each_store!(story);
}

#[test]
fn a_kill_at_any_request_to_kafka_changes_nothing() {
    async fn story(stage: Stage) {
        at_each_exchange(&stage, Point::Request, Fate::Killed).await;
    }
    on_each_store!(story);
}

#[test]
fn a_kill_at_any_response_from_kafka_changes_nothing() {
    async fn story(stage: Stage) {
        at_each_exchange(&stage, Point::Response, Fate::Killed).await;
    }
    on_each_store!(story);
}

#[test]
fn a_zombie_that_wakes_at_any_step_in_the_database_changes_nothing() {
    async fn story(stage: Stage) {
        at_each_database_step(&stage, Fate::Overtaken).await;
    }
    on_each_store!(story);
}

#[test]
fn a_zombie_that_wakes_at_any_request_to_kafka_changes_nothing() {
    async fn story(stage: Stage) {
        at_each_exchange(&stage, Point::Request, Fate::Overtaken).await;
    }
    on_each_store!(story);
}

#[test]
fn a_zombie_that_wakes_at_any_response_from_kafka_changes_nothing() {
    async fn story(stage: Stage) {
        at_each_exchange(&stage, Point::Response, Fate::Overtaken).await;
    }
    on_each_store!(story);
}
