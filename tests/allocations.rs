//! The produce and fetch paths allocate by the batch, not by the record. `--nocapture` shows the figures.
//!
//! The allocator counts by thread. All of the client runs on the test's thread, and the brokers run on another.
//! It does not see zstd's C code, which calls `malloc` itself.

use std::time::Duration;

use semel::testing::TestCluster;
use semel::{Client, Compression, Consumer, Producer, Record};
use tokio::runtime::Builder;

const LIMIT_PER_RECORD: f64 = 0.05;
const RECORDS: u32 = 50_000;
const VALUE: &[u8] = &[b'v'; 100];
const TOPIC: &str = "orders";

#[test]
fn uncompressed_records_are_sent_and_received_without_an_allocation_each() {
    assert_within_limit(Compression::None);
}

#[test]
fn compressed_records_are_sent_and_received_without_an_allocation_each() {
    for codec in [Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd] {
        assert_within_limit(codec);
    }
}

/// Nothing is warmed up: the counts include connecting, joining the group and closing.
fn assert_within_limit(codec: Compression) {
    let brokers = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let cluster = brokers.block_on(async { TestCluster::builder().brokers(3).topic(TOPIC, 6).start() });
    let bootstrap = cluster.listen().unwrap();

    let sending = allocations_per_record(produce(&bootstrap, codec));
    let receiving = allocations_per_record(consume(&bootstrap));

    println!("{codec:?}: allocations per record: {sending:.4} to produce, {receiving:.4} to fetch");
    assert!(sending < LIMIT_PER_RECORD, "{codec:?}: producing allocates {sending} times per record");
    assert!(receiving < LIMIT_PER_RECORD, "{codec:?}: fetching allocates {receiving} times per record");
}

fn allocations_per_record(work: impl Future<Output = ()>) -> f64 {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let allocations = allocation_counter::measure(|| runtime.block_on(work)).count_total;
    assert!(allocations > 0, "the counting allocator is not in use");
    allocations as f64 / f64::from(RECORDS)
}

async fn produce(bootstrap: &str, codec: Compression) {
    let client = Client::connect(bootstrap).await.unwrap();
    // Batches close when they are full. Were it by time, their number would depend on the speed of the machine.
    let producer = Producer::builder(&client).compression(codec).linger(Duration::from_secs(60)).build().await.unwrap();
    let mut deliveries = Vec::with_capacity(RECORDS as usize);
    for number in 0..RECORDS {
        let key = number.to_be_bytes();
        deliveries.push(producer.send(Record::to(TOPIC).key(&key[..]).value(VALUE)).await.unwrap());
    }
    producer.close().await.unwrap();
    for delivery in deliveries {
        assert!(delivery.await.unwrap().offset().is_some());
    }
}

async fn consume(bootstrap: &str) {
    let client = Client::connect(bootstrap).await.unwrap();
    let mut consumer = Consumer::builder(&client).group("billing").subscribe([TOPIC]).build().await.unwrap();
    let mut seen = vec![false; RECORDS as usize];
    for _ in 0..RECORDS {
        let message = consumer.recv().await.unwrap();
        assert_eq!(message.value(), Some(VALUE));
        seen[u32::from_be_bytes(message.key().unwrap().try_into().unwrap()) as usize] = true;
    }
    assert!(seen.iter().all(|seen| *seen));
    consumer.close().await.unwrap();
}
