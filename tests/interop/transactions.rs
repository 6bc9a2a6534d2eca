//! Each client's read_committed honours the other's commits and aborts.

use semel::{Isolation, TransactionalProducer};

use crate::support::{Entry, Java, Kafka};

/// Whether each transaction commits. An abort comes first, twice in a row, and last.
const COMMITS: [bool; 6] = [false, true, false, false, true, false];

fn entries_of(transaction: usize) -> Vec<Entry> {
    (0..3).map(|record| Entry::at(0).value(format!("transaction {transaction}, record {record}"))).collect()
}

fn committed_entries() -> Vec<Entry> {
    (0..COMMITS.len()).filter(|transaction| COMMITS[*transaction]).flat_map(entries_of).collect()
}

fn all_entries() -> Vec<Entry> {
    (0..COMMITS.len()).flat_map(entries_of).collect()
}

#[tokio::test]
async fn java_sees_semels_committed_transactions_and_not_its_aborted_ones() {
    let kafka = Kafka::connect().await;
    let mut java = Java::start(&kafka);
    let topic = kafka.topic(1).await;

    let mut producer = TransactionalProducer::builder(&kafka.client, &topic).build().await.unwrap();
    for (number, commits) in COMMITS.into_iter().enumerate() {
        let mut transaction = producer.begin().await.unwrap();
        for entry in entries_of(number) {
            transaction.send(entry.to_record(&topic)).await.unwrap();
        }
        transaction.flush().await.unwrap();
        match commits {
            true => transaction.commit().await.unwrap(),
            false => transaction.abort().await.unwrap(),
        }
    }

    let end = kafka.end(&topic).await;
    assert_eq!(java.read(&topic, end, "read_committed").await, committed_entries());
    assert_eq!(java.read(&topic, end, "read_uncommitted").await, all_entries());
}

#[tokio::test]
async fn semel_sees_javas_committed_transactions_and_not_its_aborted_ones() {
    let kafka = Kafka::connect().await;
    let mut java = Java::start(&kafka);
    let topic = kafka.topic(1).await;

    java.run(&format!("producer transactional.id={topic}")).await;
    for (number, commits) in COMMITS.into_iter().enumerate() {
        java.run("begin").await;
        java.send_all(&topic, &entries_of(number)).await;
        java.run(if commits { "commit" } else { "abort" }).await;
    }

    assert_eq!(kafka.read(&topic, Isolation::ReadCommitted).await, committed_entries());
    assert_eq!(kafka.read(&topic, Isolation::ReadUncommitted).await, all_entries());
}
