//! Measures the outbox's relay on PostgreSQL and Apache Kafka. `bench/outbox` runs it, and the README has the method.

mod backlog;
mod latency;
mod plain;
mod relay;
mod site;

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, value_parser};
use tokio::time::Instant;

use crate::backlog::Backlog;
use crate::relay::RelayProcess;
use crate::site::Site;

/// Measures the outbox's relay. bench/outbox starts the servers, and supplies the first three options.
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
    let options @ Options { rows, rounds, .. } = Options::parse();
    let mut benchmark = Benchmark { site: Site::open(options).await?, peak_megabytes: 0.0 };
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

    println!("| Measure | Median (range) | Target | Verdict |\n|---|---|---|---|");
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
