//! Reading logs that retention and compaction have been through.

use semel::{Offset, TransactionalProducer};

use super::*;

#[test]
fn a_reader_of_a_compacted_log_gets_the_latest_committed_value_of_each_key() {
    on_embedded(async |kafka, cluster| {
        cluster.create_topic_with("orders", 1, &[("cleanup.policy", "compact"), ("delete.retention.ms", "1000")]);
        let mut producer = TransactionalProducer::builder(&kafka.client(), "till").build().await.unwrap();
        for (commits, records) in [
            (true, [("a", Some("a1")), ("b", Some("b1"))]),
            (true, [("a", Some("a2")), ("c", Some("c1"))]),
            (true, [("c", None), ("d", Some("d1"))]),
            (false, [("a", Some("a3")), ("b", None)]),
        ] {
            let mut transaction = producer.begin().await.unwrap();
            for (key, value) in records {
                let record = value.into_iter().fold(Record::to("orders").key(key), |record, value| record.value(value));
                drop(transaction.send(record).await.unwrap());
            }
            transaction.flush().await.unwrap();
            if commits { transaction.commit().await.unwrap() } else { transaction.abort().await.unwrap() }
        }

        for expected in [&["b1", "a2", "", "d1"][..], &["b1", "a2", "d1"], &["b1", "a2", "d1"]] {
            sleep(seconds(2)).await;
            cluster.compact("orders", 0);
            assert_eq!(values(&kafka.read_committed("orders").await), expected);
        }
    });
}

#[test]
fn a_new_reader_starts_at_what_retention_has_left() {
    on_embedded(async |kafka, cluster| {
        cluster.create_topic_with("orders", 1, &[("retention.ms", "600000"), ("segment.ms", "60000")]);
        let producer = Producer::builder(&kafka.client()).build().await.unwrap();
        for value in ["old", "recent"] {
            deliver(&producer, value).await;
            sleep(seconds(480)).await;
        }

        let first = receive(&mut reader(&kafka).await, 1).await;
        assert_eq!((values(&first), first[0].offset()), (vec!["recent".to_owned()], Offset(1)));
    });
}
