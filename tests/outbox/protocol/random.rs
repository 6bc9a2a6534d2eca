//! Three replicas and four writers, under faults drawn from a seed. `SEMEL_TEST_SEEDS=START..END` chooses other seeds.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, mpsc};

use fastrand::Rng;
use futures::future::{join, join_all};
use semel::testing::{Fault, Release, StoredRecord, TransactionVersion};
use semel::{BrokerId, Error, ErrorCode, ErrorKind, Status};
use semel_client::internal::ErrorExt;
use semel_outbox::internal::{Step, tap};

use super::site::Memory;
use super::stage::{Replica, Stage};
use crate::support::*;

const MISHAPS: usize = 40;
const APIS: [Api; 8] = [
    Api::InitProducerId,
    Api::OffsetFetch,
    Api::AddOffsetsToTxn,
    Api::AddPartitionsToTxn,
    Api::TxnOffsetCommit,
    Api::Produce,
    Api::EndTxn,
    Api::EndTxn,
];

/// Only this writer has its keys, as if it locked them.
async fn write(stage: &Stage, writer: usize, mut rng: Rng, is_calm: &AtomicBool) {
    let keys = [0, 1, 2].map(|key| format!("{writer}-{key}"));
    while !is_calm.load(SeqCst) {
        let mut writing = stage.begin().await;
        for _ in 0..rng.usize(1..3) {
            let rows: Vec<_> = (0..rng.usize(1..8)).map(|_| keys[rng.usize(..3)].as_str()).collect();
            writing.insert(rows).await;
            let longest = if rng.u8(..20) == 0 { 5000 } else { 200 };
            sleep(millis(rng.u64(..longest))).await;
        }
        if rng.u8(..8) > 0 {
            writing.commit().await;
        }
        sleep(millis(rng.u64(..200))).await;
    }
}

struct World<'a> {
    stage: &'a Stage,
    rng: Rng,
    is_calm: Arc<AtomicBool>,
    replicas: Vec<Replica>,
    faults: Vec<Fault>,
}

impl World<'_> {
    /// Its steps in the database take time, now and then longer than its lease, and some fail.
    fn start(&mut self) -> Replica {
        let (rng, is_calm) = (Mutex::new(self.rng.fork()), self.is_calm.clone());
        let store = tap(self.stage.site.store(), move |step| {
            let mut rng = rng.lock().unwrap();
            let luck = if is_calm.load(SeqCst) || step == Step::Glance { u32::MAX } else { rng.u32(..300) };
            let delay = millis(rng.u64(..if luck == 0 { 4000 } else { 10 }));
            Box::pin(async move {
                sleep(delay).await;
                if (1..4).contains(&luck) {
                    Err(Error::new(ErrorKind::Unavailable, "connection reset"))
                } else {
                    Ok(())
                }
            })
        });
        let rows = self.rng.usize(3..40);
        self.stage.start_with(store, |relay| relay.lease(seconds(1)).transaction_timeout(seconds(3)).batch_rows(rows))
    }

    async fn cause_mishap(&mut self) {
        let (cluster, rng) = (&self.stage.cluster, &mut self.rng);
        let active = self.replicas.iter().position(|replica| matches!(replica.handle.status(), Status::Running));
        let chosen = active.filter(|_| rng.u8(..4) > 0).unwrap_or(rng.usize(..self.replicas.len()));
        let next = cluster.next(APIS[rng.usize(..APIS.len())]);
        match rng.u8(..14) {
            0 | 1 => {
                let fresh = self.start();
                let old = std::mem::replace(&mut self.replicas[chosen], fresh);
                assert!(!matches!(old.handle.status(), Status::Halted(_)), "{:?}", old.handle.status());
                if self.rng.u8(..4) == 0 {
                    old.instance.thaw();
                    old.stop().await;
                } else {
                    old.instance.kill().await;
                }
            }
            2 | 3 => self.replicas[chosen].instance.freeze(),
            4 => self.replicas[chosen].instance.cut_connections(),
            5 => self.stage.expire_lease().await,
            6 => cluster.restart_broker(BrokerId(rng.i32(1..=3))),
            7 => self.faults.push(next.lose_request()),
            8 => self.faults.push(next.lose_response()),
            9 => self.faults.push(next.hold_request_and_disconnect()),
            10 => self.faults.push(next.hold_request()),
            11 => self.faults.push(next.hold_response()),
            12 => self.faults.push(cluster.next(Api::Produce).times(rng.usize(1..20)).fail(ErrorCode::INVALID_RECORD)),
            _ => self.stage.site.release_all().await,
        }
    }

    async fn cause_mishaps(&mut self, most_parked: &Cell<u64>) {
        for _ in 0..MISHAPS {
            self.cause_mishap().await;
            sleep(millis(self.rng.u64(..1000))).await;
            self.faults.extract_if(.., |_| self.rng.u8(..3) == 0).for_each(|fault| fault.lift());
            self.replicas.iter().filter(|_| self.rng.u8(..3) == 0).for_each(|replica| replica.instance.thaw());
            most_parked.set(most_parked.get().max(self.stage.site.parked().await));
        }
        self.faults.iter().for_each(Fault::lift);
        self.replicas.iter().for_each(|replica| replica.instance.thaw());
        self.is_calm.store(true, SeqCst);
    }
}

/// Returns the topic's log, and the most rows that were parked.
async fn run_seed(seed: u64) -> (Vec<StoredRecord>, u64) {
    use {Release::*, TransactionVersion::*};
    let (release, version) = [(Kafka4_4, V2), (Kafka4_4, V1), (Kafka2_8, V1)][seed as usize % 3];
    let cluster = TestCluster::builder().brokers(3).release(release).transaction_version(version).start();
    let (stage, is_calm) = (Stage::new(Memory::default(), cluster), Arc::new(AtomicBool::new(false)));
    let rng = Rng::with_seed(seed);
    let mut world = World { stage: &stage, rng, is_calm: is_calm.clone(), replicas: Vec::new(), faults: Vec::new() };
    world.replicas = (0..3).map(|_| world.start()).collect();
    let writers = join_all((0..4).map(|writer| write(&stage, writer, world.rng.fork(), &is_calm)));
    let most_parked = Cell::new(0);
    join(writers, world.cause_mishaps(&most_parked)).await;

    let caught_up = eventually(async || {
        stage.drained().await;
        let is_done = stage.site.parked().await == 0;
        stage.site.release_all().await;
        is_done
    });
    let is_stuck = timeout(seconds(120), caught_up).await.is_err();
    for replica in world.replicas {
        replica.stop().await;
    }
    assert!(!is_stuck, "the replicas are stuck, though the faults have ended");
    stage.verdict().await.assert_exactly_once();
    (stage.cluster.records("orders"), most_parked.get())
}

fn outcome_of(seed: u64) -> (Vec<StoredRecord>, u64) {
    let (sender, outcome) = mpsc::channel();
    run(&format!("seed {seed}"), Clock::Paused, async move || sender.send(run_seed(seed).await).unwrap());
    outcome.recv().unwrap()
}

#[test]
fn every_committed_row_is_published_once_and_in_order_whatever_goes_wrong() {
    let seeds = std::env::var("SEMEL_TEST_SEEDS").unwrap_or("0..30".into());
    let (start, end) = seeds.split_once("..").expect("SEMEL_TEST_SEEDS has the form START..END");
    let (mut records, mut aborted, mut parked) = (0, 0, 0);
    for (log, most_parked) in (start.parse().unwrap()..end.parse().unwrap()).map(outcome_of) {
        records += log.len();
        aborted += log.iter().filter(|record| record.status == semel::testing::RecordStatus::Aborted).count();
        parked += most_parked;
    }
    println!("{records} records, {aborted} aborted, {parked} parked");
    assert!(aborted > 0 && parked > 0, "these seeds abort or park nothing");
}

#[test]
fn a_seed_replays_its_run() {
    assert!(outcome_of(7) == outcome_of(7));
}
