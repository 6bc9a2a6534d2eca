//! `semel outbox relay`.

use semel::testing::{Api, BatchKind};
use semel::{BrokerId, Compression};

use crate::support::{RelayProcess, Site, wait_for};

#[tokio::test]
async fn flags_and_variables_reach_the_relay_and_its_producer() {
    let site = Site::with_outbox().await;
    site.insert("('orders', 'a', '1'), ('orders', 'a', '2'), ('orders', 'a', '3')").await;
    let mut command = site.command("relay -z lz4 --partitioner crc32 --client-id till");
    command.env("SEMEL_COMPRESSION", "gzip").env("SEMEL_PREFIX", "shop-").env("SEMEL_BATCH_ROWS", "1");
    let _relay = RelayProcess::start(&mut command).await;

    assert_eq!(site.published("orders", 3).await, ["1", "2", "3"]);
    // The CRC-32 of "a" is 3,904,355,907, a multiple of three. Murmur2 would choose partition 1.
    let batches = site.cluster.batches("orders", 0);
    let data = batches.iter().filter(|batch| matches!(batch.kind, BatchKind::Data(_)));
    assert_eq!(data.map(|batch| batch.compression).collect::<Vec<_>>(), [Compression::Lz4; 3]);
    let status = site.run("status --json").await.json();
    assert!(site.cluster.transaction(&format!("shop-{}", status["relay_id"].as_str().unwrap())).is_some());
    assert!(site.cluster.requests().iter().all(|request| &*request.client_id == "till"));
}

#[tokio::test]
async fn either_signal_hands_the_lease_over_at_once() {
    let site = Site::with_outbox().await;
    let mut active = site.relay("--lease 1h").await;
    active.wait_for_health(200, "running").await;
    for (count, signal) in [(1, "TERM"), (2, "INT")] {
        let standby = site.relay("--lease 1h").await;
        standby.wait_for_health(200, "standby").await;
        assert_eq!(standby.metric("relay_active").await, Some(0.0));
        active.signal(signal).await;
        assert_eq!(active.exit().await.0, Some(0));

        site.insert(&format!("('orders', 'a', '{count}')")).await;
        site.published("orders", count).await;
        assert_eq!(standby.metric("relay_active").await, Some(1.0));
        active = standby;
    }
    assert_eq!(site.published("orders", 2).await, ["1", "2"]);
}

#[tokio::test]
async fn a_second_signal_abandons_a_stuck_batch_to_the_next_replica() {
    let site = Site::with_outbox().await;
    let relay = site.relay("--lease 2s --drain-timeout 1h --transaction-timeout 10m").await;
    relay.wait_for_health(200, "running").await;
    let fault = site.cluster.every(Api::Produce).hold_response();
    site.insert("('orders', 'a', '1')").await;
    wait_for("the batch", async || (fault.hits() > 0).then_some(())).await;

    relay.signal("TERM").await;
    wait_for("the first signal", async || relay.log().contains("a second signal").then_some(())).await;
    relay.signal("TERM").await;
    assert_eq!(relay.exit().await.0, Some(1));

    fault.lift();
    site.insert("('orders', 'a', '2')").await;
    let _successor = site.relay("").await;
    assert_eq!(site.published("orders", 2).await, ["1", "2"]);
}

#[tokio::test]
async fn it_starts_while_kafka_is_down_and_reports_the_backlog() {
    let site = Site::with_outbox().await;
    site.insert("('orders', 'a', '1'), ('orders', 'a', '2')").await;
    site.sql("UPDATE semel_outbox SET created_at = datetime('now', '-1 hour')").await;
    site.cluster.stop_broker(BrokerId(1));
    let relay = site.relay("").await;
    assert_eq!(relay.get("/health").await.0, 503);
    assert_eq!(relay.get("/").await.0, 404);
    assert_eq!(relay.metric("backlog_rows").await, Some(2.0));
    assert!((3600.0..4000.0).contains(&relay.metric("oldest_row_age_seconds").await.unwrap()));

    site.cluster.start_broker(BrokerId(1));
    wait_for("an empty outbox", async || (relay.metric("backlog_rows").await == Some(0.0)).then_some(())).await;
    assert_eq!(relay.metric("published_rows_total").await, Some(2.0));
    let (_, text) = relay.get("/metrics").await;
    assert!(text.contains("\nsemel_producer_records_total{client=\"semel\",topic=\"orders\"} 2\n"), "{text}");
    assert_eq!(site.published("orders", 2).await, ["1", "2"]);
}

#[tokio::test]
async fn it_starts_while_the_database_is_away_and_reports_no_backlog_that_it_does_not_know() {
    let site = Site::with_outbox().await;
    site.insert("('orders', 'a', '1')").await;
    let (home, away) = (site.folder.join("shop.db"), site.folder.join("away.db"));
    std::fs::rename(&home, &away).unwrap();
    let relay = site.relay("").await;
    relay.wait_for_health(503, "stalled").await;
    assert_eq!((relay.metric("database_up").await, relay.metric("backlog_rows").await), (Some(0.0), None));

    std::fs::rename(away, home).unwrap();
    assert_eq!(site.published("orders", 1).await, ["1"]);
}
