mod ending;

use semel::{Record, Transaction, TransactionalProducer};

use crate::support::*;

/// The transactional id and the group, which [`Kafka::name`] leaves as they are on the embedded cluster.
const BILLING: &str = "billing";

async fn producer(kafka: &Kafka) -> TransactionalProducer {
    TransactionalProducer::builder(&kafka.client(), kafka.name(BILLING)).build().await.unwrap()
}

/// Opens a transaction whose records are on the brokers: the first in partition 0, the second in 1, and so on.
async fn written<'a>(producer: &'a mut TransactionalProducer, topic: &str, values: &[&str]) -> Transaction<'a> {
    let mut transaction = producer.begin().await.unwrap();
    for (partition, value) in (0..).zip(values) {
        transaction.send(Record::to(topic).partition(partition).value(value)).await.unwrap();
    }
    transaction.flush().await.unwrap();
    transaction
}

async fn committed(kafka: &Kafka, topic: &str) -> Vec<String> {
    values(&kafka.read_committed(topic).await)
}
