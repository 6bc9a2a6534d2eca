//! What replication, retention and compaction on the embedded cluster mean for Semel's clients.

mod failover;
mod logs;
mod random;

use semel::{BrokerId, Consumer, Producer, Record, TopicPartition};

use crate::support::*;

/// Sends to partition 0 of `orders`, and waits for the acknowledgement.
async fn deliver(producer: &Producer, value: &str) {
    producer.send(Record::to("orders").partition(0).value(value)).await.unwrap().await.unwrap();
}

async fn reader(kafka: &Kafka) -> Consumer {
    kafka.consumer().assign([TopicPartition::new("orders", 0)]).build().await.unwrap()
}
