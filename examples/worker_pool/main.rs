//! Handles one partition with 256 handlers at once, in key order, and measures the rate on the real clock.
//!
//! ```text
//! cargo run --example worker_pool
//! cargo run --example worker_pool -- --bootstrap localhost:9092
//! ```
//!
//! Each handler waits 10 ms, so a plain consumer loop would do 100 records a second, and the ideal here is 25,600.
//! Tokio's timers add up to a millisecond to each wait.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use lexopt::prelude::*;
use semel::testing::{Problem, TestCluster, check};
use semel::{Client, Consumer, Message, NewTopic, Producer, Record, WorkerPool};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

const RECORDS: u32 = 76_800;
const KEYS: u32 = 1000;
const CONCURRENCY: usize = 256;
const WORK: Duration = Duration::from_millis(10);

const USAGE: &str = "Usage: cargo run --example worker_pool -- [--bootstrap HOST:PORT]

  --bootstrap HOST:PORT  Use this cluster, and leave a new topic in it. By default, a broker runs in this process.";

/// A record's key, and its number.
type Job = (u32, u32);

/// What the handlers have done.
#[derive(Default)]
struct Tally {
    began: OnceLock<Instant>,
    finished: Mutex<Vec<Job>>,
    all_finished: Notify,
}

#[tokio::main]
async fn main() -> Result<()> {
    let client = match bootstrap()? {
        Some(bootstrap) => Client::connect(bootstrap).await?,
        None => TestCluster::builder().start().client(),
    };
    let topic = format!("semel-{:08x}-jobs", fastrand::u32(..));
    let jobs = place(&client, &topic).await?;
    println!("Wrote {RECORDS} records with {KEYS} keys to the one partition of {topic}");

    let tally = Arc::new(Tally::default());
    let consumer = Consumer::builder(&client).group(&topic).subscribe([&topic]).build().await?;
    let handler = {
        let tally = tally.clone();
        move |message| {
            let tally = tally.clone();
            async move { Ok(work_on(&message, &tally).await?) }
        }
    };
    let mut ended = Instant::now();
    let shutdown = async {
        tally.all_finished.notified().await;
        ended = Instant::now();
    };
    WorkerPool::new(consumer).concurrency(CONCURRENCY).run(handler, shutdown).await?;

    let elapsed = ended - *tally.began.get().context("no handler ran")?;
    let verdict = check(jobs, tally.finished.lock().unwrap().iter().copied());
    println!("Handled them in {elapsed:.2?}, {CONCURRENCY} at a time, waiting {WORK:?} for each");
    let per_second = f64::from(RECORDS) / elapsed.as_secs_f64();
    println!("per_second={per_second:.0} reordered={}", verdict.count(Problem::Reordered));
    ensure!(verdict.is_exactly_once(), "the handled records do not match the written ones: {verdict:#}");
    Ok(())
}

async fn work_on(message: &Message, tally: &Tally) -> Result<()> {
    tally.began.get_or_init(Instant::now);
    let number = |bytes: Option<&[u8]>| bytes.unwrap_or_default().try_into().map(u32::from_be_bytes);
    let job = (number(message.key())?, number(message.value())?);
    sleep(WORK).await;
    let mut finished = tally.finished.lock().unwrap();
    finished.push(job);
    if finished.len() == RECORDS as usize {
        tally.all_finished.notify_one();
    }
    Ok(())
}

/// The keys are drawn at random, so that records of one key are often close enough to be due at the same time.
async fn place(client: &Client, topic: &str) -> Result<Vec<Job>> {
    client.admin().create_topic(NewTopic::new(topic).partitions(1)).await?;
    let jobs: Vec<Job> = (0..RECORDS).map(|number| (fastrand::u32(..KEYS), number)).collect();
    let producer = Producer::builder(client).build().await?;
    for (key, number) in &jobs {
        producer.send(Record::to(topic).key(key.to_be_bytes()).value(number.to_be_bytes())).await?;
    }
    producer.close().await?;
    Ok(jobs)
}

fn bootstrap() -> Result<Option<String>> {
    let (mut parser, mut bootstrap) = (lexopt::Parser::from_env(), None);
    while let Some(argument) = parser.next()? {
        match argument {
            Long("bootstrap") => bootstrap = Some(parser.value()?.string()?),
            Long("help") | Short('h') => {
                println!("{USAGE}");
                std::process::exit(0);
            }
            _ => bail!("{}\n\n{USAGE}", argument.unexpected()),
        }
    }
    Ok(bootstrap)
}
