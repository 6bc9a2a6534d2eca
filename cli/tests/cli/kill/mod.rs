//! Three replicas of the relay are killed and frozen in mid-batch, on real servers. `scripts/kill-test` runs this.

mod faults;
mod traffic;

use std::env;
use std::time::Duration;

use semel::{Client, Database, NewTopic, Outbox};
use sqlx::pool::PoolOptions;
use sqlx::{AssertSqlSafe, Executor, FromRow, MySql, Pool, Postgres};
use tokio::time::timeout;

use self::faults::{Lease, Replicas};
use self::traffic::{PARTITIONS, Traffic, WRITERS};
use crate::support::wait_for;

const ROWS_PER_ROUND: usize = 2000;
const TIME_PER_ROUND: Duration = Duration::from_secs(60);

fn setting(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run scripts/kill-test"))
}

#[tokio::test]
async fn on_postgres() {
    each_row_is_seen_once::<Postgres>(&setting("SEMEL_TEST_POSTGRES")).await;
}

#[tokio::test]
async fn on_mariadb() {
    each_row_is_seen_once::<MySql>(&setting("SEMEL_TEST_MARIADB")).await;
}

async fn each_row_is_seen_once<DB: Database>(url: &str)
where
    for<'c> &'c Pool<DB>: Executor<'c, Database = DB>,
    (i64, i64): for<'r> FromRow<'r, DB::Row>,
{
    let (bootstrap, rounds) = (setting("SEMEL_TEST_KAFKA"), setting("SEMEL_TEST_ROUNDS").parse::<usize>().unwrap());
    let name = format!("kill_{}", fastrand::u32(..));
    let client = Client::connect(&bootstrap).await.unwrap();
    client.admin().create_topic(NewTopic::new(&name).partitions(PARTITIONS)).await.unwrap();
    let pool = PoolOptions::<DB>::new().max_connections(WRITERS + 2).connect(url).await.unwrap();
    let outbox = Outbox::with_table(pool.clone(), &name).unwrap();
    outbox.migrate().await.unwrap();

    let query = format!("SELECT coalesce(owner_token, 0), (SELECT count(*) FROM {name}_manifests) FROM {name}_control");
    let lease = async || {
        let row = sqlx::raw_sql(AssertSqlSafe(query.clone())).fetch_one(&pool).await.unwrap();
        let (owner, open_batches) = FromRow::from_row(&row).unwrap();
        Lease { owner, open_batches }
    };
    let mut replicas = Replicas::start(format!("--database-url {url} -b {bootstrap} --table {name}")).await;
    let traffic = Traffic::new(&name);
    let faults = async {
        let (mut round, mut misses) = (0, 0);
        while round < rounds {
            let is_due = async || (traffic.committed() >= (round + 1) * ROWS_PER_ROUND).then_some(());
            wait_for("a round's rows", is_due).await;
            let signal = ["KILL", "STOP"][round % 2];
            if replicas.strike(signal, &lease).await {
                round += 1
            } else {
                misses += 1
            }
            assert!(misses <= 10 + 2 * rounds, "too few faults strike the active relay in mid-batch");
        }
        traffic.stop_writing();
        misses
    };
    let write_and_drain = async {
        let (misses, ()) = tokio::join!(faults, traffic.write(&pool, &outbox));
        wait_for("an empty outbox", async || (outbox.status().await.unwrap().backlog == 0).then_some(())).await;
        misses
    };
    let whole = traffic.read_during(&client, write_and_drain);
    let misses = timeout(TIME_PER_ROUND * (rounds as u32 + 2), whole).await.expect("the run is stuck");

    let (verdict, tally) = traffic.verdict();
    println!("{}: {verdict}; {rounds} faults in mid-batch and {misses} others; {tally:?}", DB::NAME);
    verdict.assert_exactly_once();
    assert!(tally.rolled_back_rows > 0 && tally.overtaken_commits > 0, "the writers were too tame");
    assert_eq!(outbox.status().await.unwrap().parked, 0);
}
