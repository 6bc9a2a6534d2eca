//! Logs as compaction, other clients and bad disks leave them.

use semel::{Offset, TopicPartition};

use super::raw::*;
use crate::support::*;

#[test]
fn a_batch_emptied_by_compaction_is_passed() {
    on_embedded(async |kafka, cluster| {
        let partition = TopicPartition::new(kafka.topic("orders", 1).await, 0);
        cluster.append_raw("orders", 0, [plain(&["a"]), plain(&["gone", "gone"]), plain(&["b"])].concat());
        cluster.empty_batch("orders", 0, Offset(1));

        let mut consumer = kafka.consumer().assign([partition]).build().await.unwrap();

        assert_eq!(values(&receive(&mut consumer, 2).await), ["a", "b"]);
        assert_silent(&mut consumer).await;
    });
}
