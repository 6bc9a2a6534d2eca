//! Committing, aborting and dropping, when nothing goes wrong with the cluster.

use super::*;

#[test]
fn only_committed_transactions_are_read() {
    on_any_cluster(async |kafka| {
        let invoices = kafka.topic("invoices", 2).await;
        let mut producer = producer(&kafka).await;

        written(&mut producer, &invoices, &["a0", "a1"]).await.commit().await.unwrap();
        written(&mut producer, &invoices, &["b0", "b1"]).await.abort().await.unwrap();
        drop(written(&mut producer, &invoices, &["c0", "c1"]).await);
        written(&mut producer, &invoices, &["d0", "d1"]).await.commit().await.unwrap();

        assert_eq!(committed(&kafka, &invoices).await, ["a0", "d0", "a1", "d1"]);
        let everything = values(&kafka.read_uncommitted(&invoices).await);
        assert_eq!(everything, ["a0", "b0", "c0", "d0", "a1", "b1", "c1", "d1"]);
    });
}
