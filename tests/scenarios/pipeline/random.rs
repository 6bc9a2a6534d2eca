//! Each kind of runner, under faults drawn from a seed. `SEMEL_TEST_SEEDS=START..END` chooses other seeds.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::thread;

use fastrand::Rng;
use futures::TryFutureExt;
use semel::testing::TransactionVersion::{V1, V2};
use semel::testing::{Fault, Instance, Problem, Release, StoredRecord, check};
use semel::{Assignor, Consumer, ConsumerBuilder, GroupProtocol, TransactionalProducer, WorkerPool};

use super::*;

const PARTITIONS: i32 = 3;
const MISHAPS: u32 = 25;
const ORDERS_PER_MISHAP: u32 = 8;
/// Its handler takes seconds, so that there usually is a commit map.
const SLOW_KEY: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Pipeline,
    Batches,
    Pool,
}

#[derive(Clone, Copy, Debug)]
enum Members {
    Cooperative,
    Eager,
    Static,
    Kip848,
}

/// Whether the order's handler fails for good, or returns an output that is too large.
fn is_poison(number: u32) -> bool {
    number % 37 == 5
}

/// What the handlers of one run share.
#[derive(Clone)]
struct Handlers {
    rng: Arc<Mutex<Rng>>,
    /// The orders whose handlers have succeeded.
    handled: Journal,
}

impl Handlers {
    async fn bill(self, orders: Vec<Message>, kind: Kind) -> Outputs {
        let mut rng = self.rng.lock().unwrap().fork();
        let is_slow = orders.iter().any(|order| key(order) == SLOW_KEY);
        sleep(millis(rng.u64(..if is_slow { 3000 } else { 100 }))).await;
        if rng.u8(..8) == 0 {
            return Err("try again".into());
        }
        let bill = |order: &Message| match number(order) {
            number if !is_poison(number) => Ok(invoice(order)),
            number if number % 2 == 0 && kind != Kind::Pool => Ok(invoice(order).value(vec![0; 6000])),
            _ => Err(Failure::permanent("poison")),
        };
        let invoices = orders.iter().map(bill).collect::<Outputs>()?;
        orders.iter().for_each(|order| self.handled.note(entry(order)));
        Ok(invoices)
    }
}

struct World {
    cluster: TestCluster,
    release: Release,
    kind: Kind,
    members: Members,
    rng: Rng,
    handlers: Handlers,
    services: BTreeMap<u8, Service>,
}

impl World {
    fn tune(&mut self, consumer: ConsumerBuilder, number: u8) -> ConsumerBuilder {
        let classic = consumer.clone().session_timeout(seconds(6)).heartbeat_interval(seconds(1));
        let consumer = match self.members {
            Members::Cooperative => classic,
            Members::Eager => classic.assignors([Assignor::Range]),
            Members::Static => classic.instance_id(format!("service-{number}")),
            Members::Kip848 => consumer.group_protocol(GroupProtocol::Consumer),
        };
        let consumer = consumer.fetch_max_wait(seconds(2));
        consumer
            .subscribe(["orders"])
            .max_batch_len(5)
            .memory_limit(self.rng.choice([20_000, 60_000, 1 << 20]).unwrap())
    }

    async fn start(&mut self, number: u8) {
        let client = self.cluster.client_builder().request_timeout(seconds(3)).operation_timeout(seconds(4));
        let (instance, handlers, kind) = (Instance::new(client), self.handlers.clone(), self.kind);
        let (client, drain_timeout) = (instance.client(), millis(self.rng.u64(..4000)));
        let consumer = self.tune(Consumer::builder(&client), number);
        let service = if kind == Kind::Pool {
            let pool = WorkerPool::new(consumer.group(BILLING).build().await.unwrap());
            let pool = pool.dead_letters_after(u32::MAX).drain_timeout(drain_timeout).max_commit_map_size(64);
            let handler = move |order| handlers.clone().bill(vec![order], kind).map_ok(drop);
            Service::start(instance, pool.handle(), |shutdown| pool.run(handler, shutdown))
        } else {
            let pipeline = Pipeline::new(&client, BILLING)
                .consumer(|_| consumer)
                .producer(|producer| producer.delivery_timeout(seconds(5)))
                .dead_letters_after(u32::MAX)
                .drain_timeout(drain_timeout)
                .max_commit_map_size(64)
                .commit_interval(millis(200))
                .concurrency(self.rng.usize(2..10));
            Service::start(instance, pipeline.handle(), async move |shutdown| match kind {
                Kind::Batches => {
                    pipeline.run_batches(move |it| handlers.clone().bill(it.to_vec(), kind), shutdown).await
                }
                _ => pipeline.run(move |order| handlers.clone().bill(vec![order], kind), shutdown).await,
            })
        };
        self.services.insert(number, service);
    }

    async fn cause_mishap(&mut self) -> Option<Fault> {
        let (broker, number) = (BrokerId(self.rng.i32(1..=3)), self.rng.u8(..2));
        match self.rng.u8(..20) {
            0 | 1 => {
                self.services.remove(&number)?.kill().await;
                self.start(number).await;
            }
            2 => {
                // Its last commit may be a victim of some fault.
                let stopped = self.services.remove(&number)?.stop().await;
                assert!(stopped.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::Unavailable), "{stopped:?}");
                self.start(number).await;
            }
            3 => {
                self.cluster.move_leader(self.rng.choice(["orders", "invoices"])?, self.rng.i32(0..PARTITIONS), broker)
            }
            4 => self
                .cluster
                .move_transaction_coordinator(&self.cluster.open_transactions().pop()?.transactional_id, broker),
            5 => self.cluster.move_group_coordinator(BILLING, broker),
            6 => self.cluster.restart_broker(broker),
            7 => self.cluster.delay_markers(millis(self.rng.u64(1..500))),
            8 | 9 => {
                self.services[&number].instance.freeze();
                sleep(seconds(self.rng.u64(1..15))).await;
                self.services[&number].instance.thaw();
            }
            _ => return Some(self.strike_requests()),
        }
        None
    }

    fn strike_requests(&mut self) -> Fault {
        use Api::*;
        let apis: &[Api] = match self.kind {
            Kind::Pool => &[OffsetCommit, OffsetCommit, OffsetFetch, Fetch, Produce],
            _ => &[Produce, EndTxn, EndTxn, TxnOffsetCommit, AddPartitionsToTxn, InitProducerId, OffsetFetch, Fetch],
        };
        let api = self.rng.choice([apis, &[Heartbeat, ConsumerGroupHeartbeat]].concat()).unwrap();
        // The manual names this risk: no client can shut out a late write on 2.8 if it dies before it can try.
        let may_be_late = self.release != Release::Kafka2_8 || !matches!(api, Produce | TxnOffsetCommit);
        // Nothing shuts out a late plain commit. It moves the offset back, and only a further record moves it on.
        let may_be_late = may_be_late && api != OffsetCommit;
        let aimed = self.cluster.next(api).times(self.rng.choice([1, 1, 2, 15]).unwrap());
        match self.rng.u8(..if may_be_late { 5 } else { 3 }) {
            0 => aimed.lose_request(),
            1 => aimed.lose_response(),
            2 => aimed.times(1).delay_response(millis(self.rng.u64(..8000))),
            3 => aimed.times(1).delay_request(millis(self.rng.u64(..8000))),
            _ => aimed.hold_request_and_disconnect(),
        }
    }

    fn has_caught_up(&self) -> bool {
        for service in self.services.values() {
            assert!(!matches!(service.handle.status(), Status::Halted(_)), "{:?}", service.handle);
        }
        (0..PARTITIONS).all(|partition| {
            let end = self.cluster.partition("orders", partition).high_watermark;
            self.cluster.committed_offset(BILLING, "orders", partition) == Some(end)
        })
    }

    fn judge(&self) {
        let read = |topic| self.cluster.committed_records(topic).into_iter().map(stored_entry);
        let (poison, sound): (Vec<_>, Vec<_>) = read("orders").partition(|(_, number)| is_poison(*number));
        let seen = if self.kind == Kind::Pool { self.handlers.handled.entries() } else { read("invoices").collect() };
        for verdict in [check(sound, seen), check(poison, read("orders-dlt"))] {
            let repeats = if self.kind == Kind::Pool { verdict.count(Problem::Duplicated) } else { 0 };
            let is_sound = verdict.count(Problem::Reordered) == 0 && verdict.count(Problem::Lost) == 0;
            assert!(is_sound && verdict.seen() == verdict.expected() + repeats, "{:?}: {verdict:#}", self.kind);
        }
    }
}

fn stored_entry(record: StoredRecord) -> Entry {
    let parse = |bytes: Option<bytes::Bytes>| str::from_utf8(&bytes.unwrap()).unwrap().parse().unwrap();
    (parse(record.key), parse(record.value))
}

/// Orders come in transactions, some aborted, so that the log has gaps.
async fn place_orders(cluster: &TestCluster, rng: &mut Rng) {
    let mut producer = TransactionalProducer::builder(&cluster.client(), "shop").build().await.unwrap();
    for round in 0..MISHAPS {
        let mut transaction = producer.begin().await.unwrap();
        for number in round * ORDERS_PER_MISHAP..(round + 1) * ORDERS_PER_MISHAP {
            let key = rng.u32(..12);
            let order = Record::to("orders").partition(key as i32 % PARTITIONS).key(key.to_string());
            transaction.send(order.value(number.to_string())).await.unwrap();
        }
        transaction.flush().await.unwrap();
        if rng.u8(..6) == 0 { transaction.abort().await.unwrap() } else { transaction.commit().await.unwrap() }
    }
}

async fn run(seed: u64) {
    let releases = [(Release::Kafka4_4, V2), (Release::Kafka4_4, V1), (Release::Kafka2_8, V1)];
    let (release, version) = releases[seed as usize % 3];
    let kind = [Kind::Pipeline, Kind::Pipeline, Kind::Batches, Kind::Pool][seed as usize % 4];
    let cluster = TestCluster::builder().brokers(3).release(release).transaction_version(version);
    let cluster = cluster.consumer_session_timeout(seconds(6)).consumer_heartbeat_interval(seconds(1));
    let cluster = cluster.topic("orders", PARTITIONS).topic("orders-dlt", 1);
    let cluster = cluster.topic_with("invoices", PARTITIONS, &[("max.message.bytes", "5000")]).start();
    let mut rng = Rng::with_seed(seed);
    place_orders(&cluster, &mut rng).await;

    let handlers = Handlers { rng: Arc::new(Mutex::new(rng.fork())), handled: Journal::new() };
    let members = [Members::Cooperative, Members::Eager, Members::Static, Members::Kip848];
    let members = members[rng.usize(..if release == Release::Kafka2_8 { 3 } else { 4 })];
    let mut world = World { cluster, release, kind, members, rng, handlers, services: BTreeMap::new() };
    world.start(0).await;
    world.start(1).await;
    let mut faults = Vec::new();
    for _ in 0..MISHAPS {
        faults.extend(world.cause_mishap().await);
        sleep(millis(world.rng.u64(..1000))).await;
        faults.extract_if(.., |_| world.rng.u8(..6) == 0).for_each(|fault| fault.lift());
    }
    faults.iter().for_each(Fault::lift);
    let caught_up = async {
        while !world.has_caught_up() {
            sleep(seconds(1)).await;
        }
    };
    let outcome = timeout(seconds(600), caught_up).await;
    let handles: Vec<_> = world.services.values().map(|service| &service.handle).collect();
    let group = world.cluster.group(BILLING);
    assert!(outcome.is_ok(), "{kind:?} with {members:?} is stuck, though the faults have ended: {handles:?} {group:?}");
    // Time for whatever is still on its way to arrive, and for what that opens to time out.
    sleep(seconds(20)).await;
    assert!(world.has_caught_up());
    world.judge();
}

#[test]
fn no_order_is_lost_or_reordered_and_no_pipeline_repeats_one_whatever_goes_wrong() {
    let seeds = seeds(0..48);
    let start_run = |&seed| {
        let runtime = tokio::runtime::Builder::new_current_thread().start_paused(true).enable_all().build().unwrap();
        // A panic's message names its thread, and so the seed.
        let thread = thread::Builder::new().name(format!("seed {seed}")).stack_size(8 << 20);
        (seed, thread.spawn(move || runtime.block_on(run(seed))).unwrap())
    };
    let mut failed = Vec::new();
    for together in seeds.chunks(8) {
        let runs: Vec<_> = together.iter().map(start_run).collect();
        failed.extend(runs.into_iter().filter_map(|(seed, run)| run.join().is_err().then_some(seed)));
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}
