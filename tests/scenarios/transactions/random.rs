//! The loop of the manual, under faults drawn from a seed. `SEMEL_TEST_SEEDS=START..END` chooses other seeds.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use fastrand::Rng;
use semel::testing::{Fault, Instance, RecordStatus, Release, StoredRecord, Task, check};
use semel::{Client, Error};

use super::*;

const ORDERS: usize = 40;
const PARTITIONS: i32 = 3;
const MISHAPS: usize = 30;

/// What the application believes of one transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Belief {
    /// It has not called `commit`.
    Uncommitted,
    Committed,
    Aborted,
    Fenced,
    Unknown,
    /// It was killed before `commit` returned.
    Unheard,
}

/// Each transaction's size, and what is believed of it. Records carry their transaction's index in a header.
type Ledger = Arc<Mutex<Vec<(usize, Belief)>>>;

async fn process(client: Client, id: String, ledger: Ledger, mut rng: Rng) -> Result<(), Error> {
    let producer = TransactionalProducer::builder(&client, id).transaction_timeout(seconds(10));
    let mut producer = producer.producer(|producer| producer.delivery_timeout(seconds(5))).build().await?;
    let consumer = Consumer::builder(&client).group(BILLING).subscribe(["orders"]).max_batch_len(3);
    let consumer = consumer.session_timeout(seconds(6)).heartbeat_interval(seconds(1)).fetch_max_wait(seconds(2));
    let mut consumer = consumer.build().await?;
    loop {
        let Ok(orders) = consumer.recv_batch().await else { continue };
        let mut transaction = match producer.begin().await {
            Ok(transaction) => transaction,
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                consumer.rewind();
                continue;
            }
            Err(error) => return Err(error),
        };
        let index = {
            let mut ledger = ledger.lock().unwrap();
            ledger.push((orders.len(), Belief::Uncommitted));
            ledger.len() - 1
        };
        let believe = |belief| ledger.lock().unwrap()[index].1 = belief;
        for order in &orders {
            let _ = transaction.send(order.to_record("invoices").header("transaction", index.to_string())).await;
            sleep(millis(rng.u64(..300))).await;
        }
        if rng.u8(..10) > 0 {
            let _ = transaction.send_offsets(&orders).await;
        } else {
            // A change of mind, perhaps with the offsets on their way.
            let _ = timeout(millis(rng.u64(..200)), transaction.send_offsets(&orders)).await;
            drop(transaction);
            consumer.rewind();
            continue;
        }
        believe(Belief::Unheard);
        let outcome = transaction.commit().await;
        believe(match outcome {
            Ok(()) => Belief::Committed,
            Err(CommitError::Aborted(_)) => Belief::Aborted,
            Err(CommitError::Fenced(_)) => Belief::Fenced,
            Err(_) => Belief::Unknown,
        });
        if outcome.is_err() {
            consumer.rewind();
        }
    }
}

struct World {
    cluster: TestCluster,
    release: Release,
    rng: Rng,
    ledger: Ledger,
    /// By the number in their transactional id.
    services: BTreeMap<u8, (Instance, Task<()>)>,
}

impl World {
    /// Crashes the service, if it runs, and starts it. After a fatal error it starts over by itself.
    async fn restart(&mut self, number: u8) {
        self.stop(number).await;
        let client = self.cluster.client_builder().request_timeout(seconds(3)).operation_timeout(seconds(4));
        let (instance, ledger, mut rng) = (Instance::new(client), self.ledger.clone(), self.rng.fork());
        let client = instance.client();
        let task = instance.spawn(async move {
            loop {
                let _ = process(client.clone(), format!("billing-{number}"), ledger.clone(), rng.fork()).await;
            }
        });
        self.services.insert(number, (instance, task));
    }

    async fn stop(&mut self, number: u8) {
        if let Some((instance, task)) = self.services.remove(&number) {
            instance.kill().await;
            // Passes on a panic.
            task.await.unwrap_err();
        }
    }

    async fn cause_mishap(&mut self) -> Option<Fault> {
        let (broker, number) = (BrokerId(self.rng.i32(1..=3)), self.rng.u8(..2));
        match self.rng.u8(..20) {
            0 | 1 => self.restart(number).await,
            2 => self.cluster.move_leader("invoices", self.rng.i32(0..PARTITIONS), broker),
            3 => self.cluster.move_transaction_coordinator(&format!("billing-{number}"), broker),
            4 => self.cluster.move_group_coordinator(BILLING, broker),
            5 => self.cluster.restart_broker(broker),
            6 => self.cluster.delay_markers(millis(self.rng.u64(1..500))),
            7 => {
                self.services[&number].0.freeze();
                sleep(seconds(self.rng.u64(1..15))).await;
                self.services[&number].0.thaw();
            }
            _ => return Some(self.strike_requests()),
        }
        None
    }

    fn strike_requests(&mut self) -> Fault {
        use Api::*;
        let apis =
            [Produce, Produce, EndTxn, EndTxn, TxnOffsetCommit, AddPartitionsToTxn, AddOffsetsToTxn, InitProducerId];
        let api = self.rng.choice(apis).unwrap();
        // The manual names this risk: no client can shut out a late write on 2.8 if it dies before it can try.
        let may_be_late = self.release != Release::Kafka2_8 || !matches!(api, Produce | TxnOffsetCommit);
        let aimed = self.cluster.next(api).times(self.rng.choice([1, 1, 2, 15]).unwrap());
        match self.rng.u8(..if may_be_late { 6 } else { 3 }) {
            0 => aimed.lose_request(),
            1 => aimed.lose_response(),
            2 => aimed.execute_then_fail(ErrorCode::REQUEST_TIMED_OUT),
            3 => aimed.times(1).delay_request(millis(self.rng.u64(..8000))),
            _ => aimed.hold_request_and_disconnect(),
        }
    }
}

/// Returns what was believed of each transaction, all of which the log bears out.
async fn run(seed: u64) -> Vec<Belief> {
    let kinds = [(Release::Kafka4_4, V2), (Release::Kafka4_4, V1), (Release::Kafka2_8, V1)];
    let (release, version) = kinds[seed as usize % kinds.len()];
    let cluster = TestCluster::builder().brokers(3).release(release).transaction_version(version);
    let cluster = cluster.topic("orders", PARTITIONS).topic("invoices", PARTITIONS).start();
    let producer = Producer::builder(&cluster.client()).build().await.unwrap();
    for number in 0..ORDERS {
        producer.send(Record::to("orders").key(format!("key-{}", number % 7)).value(number.to_string())).await.unwrap();
    }
    producer.close().await.unwrap();

    let (rng, ledger) = (Rng::with_seed(seed), Ledger::default());
    let mut world = World { cluster: cluster.clone(), release, rng, ledger: ledger.clone(), services: BTreeMap::new() };
    world.restart(0).await;
    world.restart(1).await;
    let mut faults = Vec::new();
    for _ in 0..MISHAPS {
        faults.extend(world.cause_mishap().await);
        sleep(millis(world.rng.u64(..1500))).await;
        faults.extract_if(.., |_| world.rng.u8(..6) == 0).for_each(|fault| fault.lift());
    }
    faults.iter().for_each(Fault::lift);
    let progress = || cluster.committed_offsets(BILLING).values().map(|committed| committed.offset.0).sum::<i64>();
    let caught_up = async {
        while progress() < ORDERS as i64 {
            sleep(seconds(1)).await;
        }
    };
    timeout(seconds(120), caught_up).await.expect("the services are stuck, though the faults have ended");
    // Time for whatever is still on its way to arrive, and for what that opens to time out.
    sleep(seconds(20)).await;
    world.stop(0).await;
    world.stop(1).await;

    let pairs = |topic| cluster.committed_records(topic).into_iter().map(|record| (record.key, record.value));
    check(pairs("orders"), pairs("invoices")).assert_exactly_once();
    judge(&ledger.lock().unwrap(), &cluster.records("invoices"))
}

/// A panic's message names its thread, and so the seed.
fn start_run(seed: u64) -> JoinHandle<Vec<Belief>> {
    let runtime = tokio::runtime::Builder::new_current_thread().start_paused(true).enable_all().build().unwrap();
    thread::Builder::new().name(format!("seed {seed}")).spawn(move || runtime.block_on(run(seed))).unwrap()
}

fn judge(ledger: &[(usize, Belief)], log: &[StoredRecord]) -> Vec<Belief> {
    assert!(log.iter().all(|record| record.status != RecordStatus::Open), "a transaction hangs");
    for (index, &(size, belief)) in ledger.iter().enumerate() {
        let header = [("transaction".to_owned(), Some(index.to_string().into()))];
        let found = log.iter().filter(|record| record.status == RecordStatus::Committed && record.headers == header);
        let found = found.count();
        let is_right = match belief {
            Belief::Committed => found == size,
            Belief::Uncommitted | Belief::Aborted | Belief::Fenced => found == 0,
            Belief::Unknown | Belief::Unheard => found == size || found == 0,
        };
        assert!(is_right, "transaction {index} is {belief:?}, but {found} of its {size} records are committed");
    }
    ledger.iter().map(|(_, belief)| *belief).collect()
}

#[test]
fn every_order_is_billed_once_and_every_verdict_is_true_whatever_goes_wrong() {
    let seeds = seeds(0..200);
    let mut tally = BTreeMap::<Belief, usize>::new();
    for together in seeds.chunks(8) {
        let runs: Vec<_> = together.iter().copied().map(start_run).collect();
        let beliefs = runs.into_iter().flat_map(|run| run.join().expect("a seed failed"));
        beliefs.for_each(|belief| *tally.entry(belief).or_default() += 1);
    }
    println!("{tally:?}");
    assert_eq!(tally.len(), 6, "these seeds do not reach every outcome: {tally:?}");
}
