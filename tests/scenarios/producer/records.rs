//! What a record looks like after its journey.

use semel::{Offset, Producer, Record};

use crate::support::*;

#[test]
fn a_record_that_is_sent_can_be_read() {
    on_any_cluster(async |kafka| {
        let orders = kafka.topic("orders", 3).await;
        let producer = Producer::builder(&kafka.client()).build().await.unwrap();

        let delivery = producer.send(Record::to(&orders).key("0").value("paid")).await.unwrap();
        let position = delivery.await.unwrap();

        assert_eq!((position.topic(), position.partition(), position.offset()), (&*orders, 2, Some(Offset(0))));
        assert_eq!(values(&kafka.read_committed(&orders).await), ["paid"]);
        producer.close().await.unwrap();
    });
}
