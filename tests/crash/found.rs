//! Faults that seeds have found, staged so that no change of the schedule loses them.

use std::future::pending;

use semel_outbox::internal::{MemoryStore, relay_on};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn on_kafka_2_8_a_dead_relays_late_checkpoint_does_not_block_its_successor() {
    let (cluster, store) = (brokers().release(Release::Kafka2_8).topic("orders", 1).start(), MemoryStore::default());
    let relay = |instance: &Instance| relay_on(Arc::new(store.clone()), &instance.client()).lease(seconds(1));
    let mut transaction = store.begin();
    transaction.insert(&record("orders", (0, 0)));
    transaction.commit();
    let late = cluster.next(Api::TxnOffsetCommit).hold_request_and_disconnect();
    let (ended, doomed) = (cluster.next(Api::EndTxn).hold_response(), cluster.instance());
    doomed.spawn(relay(&doomed).run(pending::<()>()));
    ended.struck().await;
    doomed.kill().await;
    sleep(millis(100)).await;
    late.release();

    let drained = async {
        while store.backlog() > 0 {
            sleep(seconds(1)).await;
        }
    };
    timeout(seconds(90), relay(&cluster.instance()).run(drained)).await.expect("the successor is stuck").unwrap();

    assert_eq!(cluster.committed_records("orders").len(), 1);
}
