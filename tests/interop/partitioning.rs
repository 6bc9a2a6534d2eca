//! A key stays on its partition when its producer moves to Semel.

use std::collections::{BTreeMap, BTreeSet};

use semel::{Partitioner, Producer};

use crate::support::{Entry, Java, Kafka, Kcat, send_all};

const KEYS: usize = 1000;
/// Not a power of two, so that every bit of a hash counts, the sign included.
const PARTITIONS: i32 = 13;

#[tokio::test]
async fn a_thousand_keys_land_where_java_puts_them() {
    let kafka = Kafka::connect().await;
    let mut java = Java::start(&kafka);
    let topic = kafka.topic(PARTITIONS).await;
    // Every length of murmur2's tail, the empty key, and bytes that are negative in Java.
    let mut random = fastrand::Rng::with_seed(1);
    let key = |length| (0..length).map(|_| random.u8(..)).collect::<Vec<_>>();
    let entries: Vec<_> = (0..KEYS).map(key).map(|key| Entry::at(0).key(key)).collect();

    let ours = send_all(Producer::builder(&kafka.client), &topic, &entries).await;
    java.run("producer").await;
    let theirs = java.send_all(&topic, &entries).await;

    assert_eq!(ours, theirs);
    assert_eq!(BTreeSet::from_iter(ours), (0..PARTITIONS).collect());
}

#[tokio::test]
async fn with_crc32_a_thousand_keys_land_where_librdkafka_puts_them() {
    let kafka = Kafka::connect().await;
    let topic = kafka.topic(PARTITIONS).await;
    let keys: Vec<_> = (0..KEYS).map(|number| format!("{}{number}", "é".repeat(number % 9))).collect();
    let entries: Vec<_> = keys.iter().map(|key| Entry::at(0).key(&**key)).collect();

    Kcat(&kafka).write(&topic, &[], &keys.iter().map(|key| format!("{key}:value\n")).collect::<String>()).await;
    let theirs: BTreeMap<_, _> =
        Kcat(&kafka).read(&topic).await.into_iter().map(|(partition, entry)| (entry.key, partition)).collect();
    let ours = send_all(Producer::builder(&kafka.client).partitioner(Partitioner::crc32()), &topic, &entries).await;

    assert_eq!(ours, entries.iter().map(|entry| theirs[&entry.key]).collect::<Vec<_>>());
    assert_eq!(BTreeSet::from_iter(ours), (0..PARTITIONS).collect());
}
