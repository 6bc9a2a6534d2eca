//! The time from a SQL commit to a `read_committed` reader, under a light load.

use std::time::Duration;

use anyhow::Result;
use semel::Record;
use tokio::time::{Instant, interval};

use crate::Samples;
use crate::backlog::{Audit, DIGITS, KEYS, VALUE_SIZE};
use crate::relay::RelayProcess;
use crate::site::Site;

const ROWS_PER_SECOND: u32 = 200;

pub struct Delays {
    pub millis: Samples,
    /// The rows per second that the writer managed.
    pub rate: f64,
}

pub async fn measure(site: &Site) -> Result<Delays> {
    let measured = (site.options.latency_seconds * ROWS_PER_SECOND) as usize;
    // The relay takes over meanwhile, and the broker compiles its paths for small transactions.
    let warm_up = measured / 2;
    let (rows, topic) = (warm_up + measured, site.start_afresh().await?);
    let mut relay = RelayProcess::start(&site.options)?;
    let both = async { tokio::try_join!(write(site, &topic, rows), read(site, &topic, rows)) };
    let (committed, arrived) = relay.during(both).await?;
    relay.stop().await?;

    let delays = committed.iter().zip(arrived).skip(warm_up).map(|(committed, arrived)| arrived - *committed);
    Ok(Delays {
        millis: Samples(delays.map(|delay| delay.as_secs_f64() * 1e3).collect()),
        rate: (measured - 1) as f64 / (committed[rows - 1] - committed[warm_up]).as_secs_f64(),
    })
}

/// Returns when each row's commit was begun.
async fn write(site: &Site, topic: &str, rows: usize) -> Result<Vec<Instant>> {
    let (mut ticks, mut times) = (interval(Duration::from_secs(1) / ROWS_PER_SECOND), Vec::new());
    for number in 0..rows as u64 {
        ticks.tick().await;
        let value = format!("{:x<VALUE_SIZE$}", format!("{number:0DIGITS$}"));
        let mut transaction = site.pool.begin().await?;
        site.outbox.enqueue(&mut transaction, Record::to(topic).key((number % KEYS).to_string()).value(value)).await?;
        times.push(Instant::now());
        transaction.commit().await?;
    }
    Ok(times)
}

/// Returns when each row arrived.
async fn read(site: &Site, topic: &str, rows: usize) -> Result<Vec<Instant>> {
    let (mut reader, mut audit, mut times) = (site.reader(topic).await?, Audit::new(), Vec::new());
    while times.len() < rows {
        times.push((audit.note(&reader.recv().await?)?, Instant::now()));
    }
    times.sort_unstable();
    Ok(times.into_iter().map(|(_, time)| time).collect())
}
