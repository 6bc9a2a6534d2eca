//! Measures the outbox's relay and the inbox on PostgreSQL and Apache Kafka. `bench/outbox` runs it, and the README has the method.

mod backlog;
mod inbox;
mod latency;
mod plain;
mod relay;
mod site;

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use tokio::time::Instant;

use crate::backlog::Backlog;
use crate::inbox::{Reader, Topic};
use crate::relay::RelayProcess;
use crate::site::Site;

/// Measures the outbox's relay and the inbox. bench/outbox starts the servers, and supplies the first three options.
#[derive(Parser)]
struct Options {
    /// The `semel` binary
    #[arg(long)]
    semel: PathBuf,
    /// A throw-away PostgreSQL, whose outbox is emptied
    #[arg(long)]
    database_url: String,
    /// A throw-away Kafka
    #[arg(long)]
    bootstrap: String,
    /// The size of the backlog
    #[arg(long, default_value_t = 500_000, value_parser = value_parser!(u64).range(1..=10_000_000))]
    rows: u64,
    /// How many times the relay and the plain loop each drain it
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// How long latency is measured
    #[arg(long, default_value_t = 20, value_parser = value_parser!(u32).range(1..=600))]
    latency_seconds: u32,
    /// How many delayed events wait
    #[arg(long, default_value_t = 10_000_000, value_parser = value_parser!(u64).range(1..=10_000_000))]
    delayed: u64,
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "relay,delayed,inbox")]
    parts: Vec<Part>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    Relay,
    Delayed,
    Inbox,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Drain {
    PlainLoop,
    Relay,
    RelayUnderOldSnapshot,
}

struct Benchmark {
    site: Site,
    peak_megabytes: f64,
}

impl Benchmark {
    /// Returns rows per second.
    async fn measure(&mut self, drain: Drain, rows: u64) -> Result<f64> {
        let site = &self.site;
        let backlog = Backlog::load(site, rows).await?;
        let snapshot = if drain == Drain::RelayUnderOldSnapshot { Some(site.hold_snapshot().await?) } else { None };
        let started = Instant::now();
        let elapsed = if drain == Drain::PlainLoop {
            plain::drain(&site.options).await?;
            started.elapsed()
        } else {
            let mut relay = RelayProcess::start(&site.options)?;
            relay.during(backlog.last_row_deleted(site)).await?;
            let elapsed = started.elapsed();
            self.peak_megabytes = self.peak_megabytes.max(relay.peak_megabytes()?);
            relay.stop().await?;
            elapsed
        };
        if let Some(snapshot) = snapshot {
            snapshot.rollback().await?;
        }
        backlog.check_arrival(site).await?;
        let rate = rows as f64 / elapsed.as_secs_f64();
        eprintln!("{drain:?}: {rows} rows in {elapsed:.2?}, {rate:.0} rows/s");
        Ok(rate)
    }
}

/// One or more measurements.
#[derive(Default)]
struct Samples(Vec<f64>);

impl Samples {
    fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) * percent / 100]
    }

    fn median(&self) -> f64 {
        self.percentile(50)
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.0} rows/s ({:.0} to {:.0})", self.median(), self.percentile(0), self.percentile(100))
    }
}

fn report(measure: &str, result: impl fmt::Display, target: &str, is_met: bool) {
    println!("| {measure} | {result} | {target} | {} |", if is_met { "met" } else { "MISSED" });
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let benchmark = &mut Benchmark { site: Site::open(Options::parse()).await?, peak_megabytes: 0.0 };
    println!("| Measure | Median (range) | Target | Verdict |\n|---|---|---|---|");
    for part in benchmark.site.options.parts.clone() {
        match part {
            Part::Relay => measure_relay(benchmark).await?,
            Part::Delayed => measure_delayed(benchmark).await?,
            Part::Inbox => measure_inbox(&benchmark.site).await?,
        }
    }
    Ok(())
}

async fn measure_inbox(site: &Site) -> Result<()> {
    let Options { rows, rounds, .. } = site.options;
    let (whole, short) = (Topic::load(site, rows).await?, Topic::load(site, rows.div_ceil(25)).await?);
    for warm_up in [Reader::PlainLoop, Reader::BatchInbox] {
        whole.measure(site, warm_up).await?;
    }
    let [mut plain, mut batches, mut records] = <[Samples; 3]>::default();
    for _ in 0..rounds {
        plain.0.push(whole.measure(site, Reader::PlainLoop).await?);
        batches.0.push(whole.measure(site, Reader::BatchInbox).await?);
        records.0.push(short.measure(site, Reader::RecordInbox).await?);
    }
    println!("| Plain loop of multi-row inserts | {plain} | | |\n| Inbox, by record | {records} | | |");
    let ratio = batches.median() / plain.median();
    report("Inbox, in batches", format!("{batches}, {ratio:.2} of the loop"), "0.80", ratio >= 0.8);
    let ratio = batches.median() / records.median();
    report("The same, against the inbox by record", format!("{ratio:.1} times"), "10", ratio >= 10.0);
    Ok(())
}

async fn measure_delayed(benchmark: &mut Benchmark) -> Result<()> {
    let Options { rows, rounds, delayed, .. } = benchmark.site.options;
    benchmark.site.prepare_delayed(delayed).await?;
    benchmark.measure(Drain::Relay, rows).await?;
    // Without the events, and with them.
    let [mut rates, mut latencies] = <[[Samples; 2]; 2]>::default();
    for round in 0..rounds {
        for (side, waiting) in [0, delayed].into_iter().enumerate() {
            ensure!(benchmark.site.outbox.status().await?.delayed == waiting, "other events are waiting");
            rates[side].0.push(benchmark.measure(Drain::Relay, rows).await?);
            if round % 2 == 1 || rounds == 1 {
                latencies[side].0.extend(latency::measure(&benchmark.site).await?.millis.0);
            }
            benchmark.site.swap_delayed().await?;
        }
    }
    let ratio = rates[1].median() / rates[0].median();
    let result = format!("{}, {ratio:.2} of {} without", rates[1], rates[0]);
    report(&format!("Relay, beside {delayed} delayed events"), result, "0.90", ratio >= 0.9);
    let [without, with] = latencies.map(|latency| latency.median());
    let result = format!("{with:.1} ms, and {without:.1} ms without");
    report("Commit to reader, beside them", result, "0.90 of the speed", without / with >= 0.9);
    Ok(())
}

async fn measure_relay(benchmark: &mut Benchmark) -> Result<()> {
    let Options { rows, rounds, .. } = benchmark.site.options;
    for warm_up in [Drain::PlainLoop, Drain::Relay] {
        benchmark.measure(warm_up, rows).await?;
    }
    let [mut plain, mut relay, mut held] = <[Samples; 3]>::default();
    for round in 0..rounds {
        plain.0.push(benchmark.measure(Drain::PlainLoop, rows).await?);
        relay.0.push(benchmark.measure(Drain::Relay, rows).await?);
        if round % 2 == 0 {
            held.0.push(benchmark.measure(Drain::RelayUnderOldSnapshot, rows).await?);
        }
    }
    // Before the largest drain, whose files are written back for a long time.
    let delays = latency::measure(&benchmark.site).await?;
    let tenfold = benchmark.measure(Drain::Relay, 10 * rows).await?;

    println!("| Plain loop, {rows} rows | {plain} | | |");
    let ratio = relay.median() / plain.median();
    report(&format!("Relay, {rows} rows"), format!("{relay}, {ratio:.2} of the loop"), "1.00", ratio >= 1.0);
    let ratio = tenfold / relay.median();
    report("Ten times the backlog", format!("{tenfold:.0} rows/s, {ratio:.2} of the relay"), "0.80", ratio >= 0.8);
    let ratio = held.median() / relay.median();
    report("Under an old snapshot", format!("{held}, {ratio:.2} of the relay"), "0.80", ratio >= 0.8);
    let peak = benchmark.peak_megabytes;
    report("The relay's peak memory", format!("{peak:.1} MB"), "under 64 MB", peak < 64.0);
    let (median, tail) = (delays.millis.median(), delays.millis.percentile(99));
    let measure = format!("Commit to reader, at {:.0} rows/s", delays.rate);
    let is_met = median < 19.0 && delays.rate >= 195.0;
    report(&measure, format!("{median:.1} ms, 99th percentile {tail:.1} ms"), "under 19 ms at 200 rows/s", is_met);
    Ok(())
}
