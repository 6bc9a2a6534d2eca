//! Every kind of trouble at once, drawn from a seed.

use std::collections::BTreeMap;
use std::thread;

use fastrand::Rng;
use semel::testing::{Fault, Release};
use semel::{BrokerId, Compression};

use super::*;

const PARTITIONS: i32 = 2;
const REFUSALS: [ErrorCode; 5] = [
    ErrorCode::NOT_ENOUGH_REPLICAS,
    ErrorCode::INVALID_RECORD,
    ErrorCode::MESSAGE_TOO_LARGE,
    ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER,
    ErrorCode::UNKNOWN_PRODUCER_ID,
];

#[test]
fn whatever_goes_wrong_each_delivery_tells_the_truth() {
    let mut seen = BTreeMap::<&str, usize>::new();
    for seed in 0..400 {
        // A panic's message names its thread, and so the seed.
        let run = thread::Builder::new().name(format!("seed {seed}")).spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread().start_paused(true).enable_time().build();
            runtime.unwrap().block_on(async { timeout(seconds(3600), run(seed)).await.expect("the producer hangs") })
        });
        for outcome in run.unwrap().join().unwrap() {
            let name = match outcome {
                Ok(Some(_)) => "acknowledged",
                Ok(None) => "proven by a later batch",
                Err(ErrorKind::PossiblyWritten) => "unknown",
                Err(ErrorKind::Unavailable) => "timed out",
                Err(_) => "rejected",
            };
            *seen.entry(name).or_default() += 1;
        }
    }
    println!("{seen:?}");
    assert_eq!(seen.len(), 5, "the faults no longer bring about every outcome: {seen:?}");
}

async fn run(seed: u64) -> Vec<Outcome> {
    let mut rng = Rng::with_seed(seed);
    let cluster = TestCluster::builder().brokers(3).release(pick(&mut rng, [Release::Kafka4_4, Release::Kafka2_8]));
    let cluster = cluster.topic_with("orders", PARTITIONS, &[("max.message.bytes", "400")]).start();
    cluster.set_idempotent_epoch(pick(&mut rng, [0, 0, 32_765]));
    let client = cluster.client_builder().request_timeout(millis(pick(&mut rng, [300, 3000]))).build_lazy().unwrap();
    let builder = Producer::builder(&client)
        .delivery_timeout(millis(pick(&mut rng, [150, 600, 2000, 20_000])))
        .batch_size(pick(&mut rng, [0, 120, 1000]))
        .buffer_memory(pick(&mut rng, [2000, 1 << 20]))
        .linger(millis(pick(&mut rng, [0, 5])))
        .compression(pick(&mut rng, [Compression::None, Compression::None, Compression::Snappy]));
    let producer = builder.build().await.unwrap();

    let (mut deliveries, mut faults) = (Vec::new(), Vec::new());
    for _ in 0..25 {
        (0..rng.usize(..3)).for_each(|_| make_trouble(&cluster, &mut faults, &mut rng));
        for _ in 0..rng.usize(..10) {
            deliveries.push(send(&producer, deliveries.len(), &mut rng).await);
        }
        sleep(millis(pick(&mut rng, [1, 10, 100, 1000]))).await;
    }

    // Late requests get their chance to land, both before and after the producer has recovered.
    let (before, after) = faults.split_at(faults.len() / 2);
    before.iter().for_each(Fault::lift);
    (1..=3).for_each(|broker| cluster.start_broker(BrokerId(broker)));
    let flushed = producer.flush().await;
    after.iter().for_each(Fault::lift);
    sleep(seconds(30)).await;
    let outcomes = outcomes(deliveries).await;
    assert_eq!(flushed.is_ok(), outcomes.iter().all(Result::is_ok));
    check(&cluster, &outcomes);

    for partition in 0..PARTITIONS {
        let recovered = async || producer.send(Record::to("orders").partition(partition)).await.unwrap().await;
        // The first record may time out while the producer finds the leader again.
        _ = recovered().await;
        sleep(seconds(5)).await;
        recovered().await.expect("the trouble is over");
    }
    outcomes
}

fn pick<T, const N: usize>(rng: &mut Rng, choices: [T; N]) -> T {
    rng.choice(choices).unwrap()
}

/// The key is the record's number. One value in thirty is too large for the topic.
async fn send(producer: &Producer, number: usize, rng: &mut Rng) -> Delivery {
    let mut value = vec![0; if rng.u8(..30) == 0 { 500 } else { rng.usize(..60) }];
    rng.fill(&mut value);
    let record = Record::to("orders").partition(rng.i32(0..PARTITIONS));
    let record = record.key(number.to_be_bytes()).value(value);
    match rng.bool().then(|| producer.try_send(&record)) {
        Some(Ok(delivery)) => delivery,
        _ => producer.send(record).await.unwrap(),
    }
}

fn make_trouble(cluster: &TestCluster, faults: &mut Vec<Fault>, rng: &mut Rng) {
    let (broker, delay) = (BrokerId(rng.i32(1..=3)), millis(rng.u64(..1500)));
    let produce = cluster.next(Api::Produce).after(rng.usize(..3)).times(pick(rng, [1, 1, 3]));
    faults.push(match rng.u8(..14) {
        0 => produce.lose_request(),
        1 => produce.lose_response(),
        2 => produce.delay_request(delay),
        3 => produce.delay_response(delay),
        4 => produce.hold_request_and_disconnect(),
        5 => produce.fail(pick(rng, DOUBTFUL)),
        6 | 7 => produce.execute_then_fail(pick(rng, DOUBTFUL)),
        8 => produce.fail(pick(rng, REFUSALS)),
        9 => cluster.next(pick(rng, [Api::Metadata, Api::InitProducerId])).lose_response(),
        10 => return faults.iter().filter(|_| rng.bool()).for_each(Fault::release),
        11 => return cluster.restart_broker(broker),
        12 => {
            cluster.start_broker(broker);
            return cluster.move_leader("orders", rng.i32(0..PARTITIONS), broker);
        }
        _ => {
            (1..=3).for_each(|broker| cluster.start_broker(BrokerId(broker)));
            return cluster.stop_broker(broker);
        }
    });
}

fn check(cluster: &TestCluster, outcomes: &[Outcome]) {
    let (mut stored, mut latest) = (BTreeMap::new(), BTreeMap::new());
    for record in cluster.records("orders") {
        let number = usize::from_be_bytes(record.key.unwrap()[..].try_into().unwrap());
        assert_eq!(stored.insert(number, record.offset.0), None, "record {number} is in the log twice");
        if outcomes[number].is_ok() {
            assert!(latest.insert(record.partition, number) < Some(number), "record {number} is out of order");
        }
    }
    for (number, outcome) in outcomes.iter().enumerate() {
        let offset = stored.get(&number).copied();
        let is_true = match *outcome {
            Ok(None) => offset.is_some(),
            Ok(reported) => offset == reported,
            Err(kind) => kind == ErrorKind::PossiblyWritten || offset.is_none(),
        };
        assert!(is_true, "record {number} was reported as {outcome:?}, and its offset in the log is {offset:?}");
    }
}
