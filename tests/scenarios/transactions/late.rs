//! Requests that arrive after the producer has given them up.

use super::*;

#[test]
fn a_late_commit_does_not_end_the_next_transaction_halfway() {
    on_embedded(async |kafka, cluster| {
        let invoices = kafka.topic("invoices", 1).await;
        let mut producer = producer(&kafka).await;
        let late = cluster.next(Api::EndTxn).hold_request();
        written(&mut producer, &invoices, &["first"]).await.commit().await.unwrap();

        let transaction = written(&mut producer, &invoices, &["half"]).await;
        late.release();
        transaction.abort().await.unwrap();

        assert_eq!(late.hits(), 1);
        assert_eq!(committed(&kafka, &invoices).await, ["first"]);
    });
}

#[test]
fn a_late_abort_does_not_take_the_first_half_of_the_next_transaction() {
    on_embedded(async |kafka, cluster| {
        let invoices = kafka.topic("invoices", 2).await;
        let mut producer = producer(&kafka).await;
        let late = cluster.next(Api::EndTxn).hold_request_and_disconnect();
        written(&mut producer, &invoices, &["aborted"]).await.abort().await.unwrap();

        let mut transaction = written(&mut producer, &invoices, &["first half"]).await;
        late.release();
        transaction.send(Record::to(&invoices).partition(1).value("second half")).await.unwrap();
        transaction.commit().await.unwrap();

        assert_eq!(late.hits(), 1);
        assert_eq!(committed(&kafka, &invoices).await, ["first half", "second half"]);
    });
}

#[test]
fn a_late_record_of_an_aborted_transaction_never_joins_the_next() {
    on_embedded(async |kafka, cluster| {
        let mut producer = producer(&kafka).await;
        for moment in ["before-begin", "after-begin", "after-a-write"] {
            let invoices = kafka.topic(moment, 1).await;
            let late = cluster.next(Api::Produce).hold_request_and_disconnect();
            let arrive_if = |now| (now == moment).then(|| late.release());
            let mut transaction = producer.begin().await.unwrap();
            let delivery = transaction.send(Record::to(&invoices).value("aborted")).await.unwrap();
            late.struck().await;
            transaction.abort().await.unwrap();
            assert_eq!(delivery.await.unwrap_err().kind(), ErrorKind::PossiblyWritten);

            arrive_if("before-begin");
            let mut transaction = producer.begin().await.unwrap();
            arrive_if("after-begin");
            transaction.send(Record::to(&invoices).value("kept")).await.unwrap().await.unwrap();
            arrive_if("after-a-write");
            transaction.commit().await.unwrap();

            assert_eq!(committed(&kafka, &invoices).await, ["kept"], "{moment}");
        }
    });
}

#[test]
fn late_offsets_of_an_aborted_transaction_neither_stay_pending_nor_commit() {
    on_embedded(async |kafka, cluster| {
        let (mut consumer, invoices) = shop(&kafka).await;
        let mut producer = producer(&kafka).await;
        let late = cluster.next(Api::TxnOffsetCommit).hold_request_and_disconnect();
        billed(&mut producer, &invoices, &next(&mut consumer).await).await.abort().await.unwrap();
        sleep(seconds(1)).await;

        late.release();
        consumer.rewind();

        assert_eq!(text(&next(&mut consumer).await), "o1");
    });
}

#[test]
fn offsets_that_a_late_request_could_overwrite_are_refused() {
    on_embedded(async |kafka, cluster| {
        let (mut consumer, invoices) = shop(&kafka).await;
        let mut producer = producer(&kafka).await;
        cluster.next(Api::TxnOffsetCommit).hold_request_and_disconnect();
        let mut transaction = billed(&mut producer, &invoices, &next(&mut consumer).await).await;

        assert!(transaction.send_offsets(&next(&mut consumer).await).await.is_err());

        assert_aborted(transaction.commit().await, &["could still overwrite"]);
        assert_eq!(cluster.committed_offset(BILLING, "orders", 0), None);
    });
}

#[test]
fn a_deleted_topic_with_a_record_in_doubt_does_not_stop_later_transactions() {
    on_embedded(async |kafka, cluster| {
        let (doomed, invoices) = (kafka.topic("doomed", 1).await, kafka.topic("invoices", 1).await);
        let mut producer = producer(&kafka).await;
        let lost = cluster.next(Api::Produce).lose_request();
        let mut transaction = producer.begin().await.unwrap();
        transaction.send(Record::to(&doomed).value("in doubt")).await.unwrap();
        lost.struck().await;
        cluster.delete_topic(&doomed);

        assert_aborted(transaction.commit().await, &["doomed"]);

        written(&mut producer, &invoices, &["kept"]).await.commit().await.unwrap();
        assert_eq!(committed(&kafka, &invoices).await, ["kept"]);
    });
}
