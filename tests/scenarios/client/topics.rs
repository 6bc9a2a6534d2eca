//! Creating topics.

use semel::{ErrorCode, ErrorKind, NewTopic};

use crate::support::*;

#[test]
fn a_new_topic_has_its_partitions_and_can_be_read_at_once() {
    on_any_cluster(async |kafka| {
        let name = kafka.name("orders");
        let topic = NewTopic::new(&name).partitions(5).replication_factor(1).config("cleanup.policy", "compact");

        kafka.client().admin().create_topic(topic).await.unwrap();

        assert_eq!(kafka.partitions(&name).await.len(), 5);
        assert!(kafka.read_committed(&name).await.is_empty());
        assert!(kafka.read_uncommitted(&name).await.is_empty());
    });
}

#[test]
fn a_topic_that_cannot_be_created_is_refused_with_the_reason() {
    on_any_cluster(async |kafka| {
        let (admin, taken) = (kafka.client().admin(), kafka.topic("orders", 1).await);
        let other = || NewTopic::new(kafka.name("other"));

        for (topic, code) in [
            (NewTopic::new(taken), ErrorCode::TOPIC_ALREADY_EXISTS),
            (other().partitions(0), ErrorCode::INVALID_PARTITIONS),
            (other().replication_factor(20), ErrorCode::INVALID_REPLICATION_FACTOR),
            (other().config("cleanup.policy", "never"), ErrorCode::INVALID_CONFIG),
        ] {
            let error = admin.create_topic(topic).await.unwrap_err();
            assert_eq!(error.code(), Some(code), "{error}");
        }
        let error = admin.create_topic(NewTopic::new("two words")).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Rejected);
        assert_mentions(&error, &["\"two words\" is not a topic name"]);
    });
}

#[test]
fn a_creation_whose_answer_is_lost_still_succeeds() {
    on_embedded(async |kafka, cluster| {
        cluster.next(Api::CreateTopics).lose_response();

        kafka.client().admin().create_topic(NewTopic::new("orders")).await.unwrap();

        assert_eq!(cluster.request_count(Api::CreateTopics), 2);
    });
}

#[test]
fn a_dropped_creation_leaves_the_client_usable() {
    on_embedded(async |kafka, cluster| {
        let admin = kafka.client().admin();
        cluster.next(Api::CreateTopics).hold_response();

        timeout(seconds(1), admin.create_topic(NewTopic::new("orders"))).await.unwrap_err();

        admin.create_topic(NewTopic::new("invoices").partitions(2)).await.unwrap();
        assert_eq!(kafka.partitions("invoices").await.len(), 2);
    });
}
