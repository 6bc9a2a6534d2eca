//! What is enqueued is what Kafka gets.

use semel::{Record, Relay};

use crate::support::*;

#[test]
fn a_committed_record_reaches_kafka_with_its_id() {
    async fn story<DB: TestDatabase>(db: Db<DB>, kafka: Kafka) {
        let (outbox, orders) = (db.outbox().await, kafka.topic("orders", 3).await);
        let mut sql = db.begin().await;
        let id = outbox.enqueue(&mut sql, Record::to(&orders).key("o-17").value("placed")).await.unwrap();
        outbox.commit(sql).await.unwrap();

        let relay = Running::start(Relay::new(outbox.clone(), &kafka.client()));
        relay.active().await;
        db.drained(&outbox).await;
        relay.stop().await;

        let messages = kafka.read_committed(&orders).await;
        assert_eq!(values(&messages), ["placed"]);
        assert_eq!(messages[0].header("id"), Some(id.to_string().as_bytes()));
    }
    on_each_database!(story);
}
