//! The conformance suite for a SQL driver.

mod inbox;
mod outbox;
mod site;
mod transactions;

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use semel_outbox::Driver;
use tokio::time::timeout;

use self::site::{Calls, Site};

const STORY_TIMEOUT: Duration = Duration::from_secs(120);
const LEAST_CONNECTIONS: usize = 4;

type Story<D> = for<'a> fn(&'a Site<D>) -> LocalBoxFuture<'a, ()>;

/// Each function, with its name.
macro_rules! stories {
    ($($module:ident::$story:ident),* $(,)?) => {
        [$((stringify!($story), (|site| $module::$story(site).boxed_local()) as Story<D>)),*]
    };
}

/// Tests a [`Driver`] against its database: its statements, transactions and errors, the outbox and its relay, and the
/// inbox under failures, kills and rebalances, both by record and in batches.
///
/// Give it a pool of at least four connections to a database for tests, and run it on the real clock. Kafka is a
/// [`TestCluster`](crate::TestCluster). It takes some seconds. It creates tables whose names begin with `semel_check_`,
/// and drops them unless it fails. On a server, it also ends connections of its own.
///
/// ```no_run
/// # async fn example(driver: impl semel_outbox::Driver + Clone) {
/// semel_testing::check_driver(driver).await;
/// # }
/// ```
///
/// # Panics
///
/// With the name of the first story that fails.
pub async fn check_driver<D: Driver + Clone>(driver: D) {
    let connections = driver.max_connections();
    assert!(connections >= LEAST_CONNECTIONS, "the pool has {connections} connections, and needs {LEAST_CONNECTIONS}");
    let once = stories![
        transactions::values_and_counts_come_back_as_they_went,
        transactions::only_a_commit_keeps_a_write,
        transactions::a_transaction_that_is_dropped_at_any_point_is_rolled_back,
        transactions::errors_have_the_databases_code,
        outbox::committed_events_are_published_once_and_whole,
        outbox::a_delayed_event_waits_and_can_be_cancelled,
        outbox::a_row_is_parked_and_released,
    ];
    let by_record_and_in_batches = stories![
        inbox::each_record_and_its_event_happen_once_through_kills_and_rebalances,
        inbox::two_owners_of_one_partition_apply_each_record_once,
        inbox::an_attempt_that_fails_panics_or_overruns_leaves_nothing_behind,
        inbox::a_swallowed_error_keeps_none_of_the_attempt,
        inbox::the_record_at_fault_becomes_a_dead_letter,
        inbox::a_lost_connection_makes_no_dead_letter,
        inbox::a_repeated_id_is_passed_over,
        inbox::an_operator_skips_and_rewinds,
    ];
    let runs = once.map(|story| (story, Calls::PerRecord)).into_iter();
    let runs =
        runs.chain(by_record_and_in_batches.into_iter().flat_map(|story| Calls::BOTH.map(|calls| (story, calls))));
    let mut site = Site::open(driver).await;
    for ((name, story), calls) in runs {
        let whole = async {
            site.reset(calls).await;
            story(&site).await;
        };
        let fault = match timeout(STORY_TIMEOUT, AssertUnwindSafe(whole).catch_unwind()).await {
            Ok(Ok(())) => continue,
            Ok(Err(panic)) => {
                let text = panic.downcast_ref::<&str>().map(|text| text.to_string());
                text.or(panic.downcast_ref::<String>().cloned()).unwrap_or_default()
            }
            Err(_) => format!("it did not end in {STORY_TIMEOUT:?}"),
        };
        let how = if calls == Calls::PerBatch { ", in batches" } else { "" };
        panic!("the driver fails the story \"{}\"{how}: {fault}", name.replace('_', " "));
    }
    site.close().await;
}
