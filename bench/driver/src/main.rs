//! Runs the contenders, checks their work, and reports. `bench/compare` starts it, and the README has the method.

mod chart;
mod check;
mod commands;
mod contender;
mod corpus;
mod heat;
mod latency;
mod report;
mod results;
mod rows;
mod site;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Parser, value_parser};

use crate::contender::{CONTENDERS, SEMEL};
use crate::heat::Heat;
use crate::results::Results;
use crate::rows::{ROWS, Row};
use crate::site::Site;

/// Compares Semel with other Kafka clients on one broker.
#[derive(Parser)]
#[command(name = "bench/compare")]
struct Options {
    /// The rows to measure, separated by commas. By default, all
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(ROWS.iter().map(|row| row.name)))]
    rows: Vec<String>,
    /// Who takes part, separated by commas. By default, all
    #[arg(long, value_delimiter = ',', value_parser = CONTENDERS)]
    contenders: Vec<String>,
    /// How many times each contender runs each row
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// The number of records, as a percentage of each row's own
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u64).range(1..=1000))]
    percent: u64,
    /// A throw-away broker that is running and warm. By default, one is started and warmed
    #[arg(long, required_unless_present = "report")]
    bootstrap: Option<String>,
    /// Warms that broker first
    #[arg(long)]
    warm_broker: bool,
    /// That broker's folder of logs, to measure the bytes stored
    #[arg(long)]
    log_dir: Option<PathBuf>,
    /// That broker's TLS listener, without which the rows about TLS are left out
    #[arg(long, requires = "tls_ca")]
    tls_bootstrap: Option<String>,
    /// The certificate that signed that listener's
    #[arg(long)]
    tls_ca: Option<String>,
    /// One more KEY=VALUE for each contender, such as workers=2
    #[arg(long)]
    with: Vec<String>,
    /// A command that gets the contender's process id before each measured pass, such as 'perf record -g -p'
    #[arg(long)]
    attach: Option<String>,
    /// Where the results go. The chart goes beside them. By default, results.tsv beside this program
    #[arg(long)]
    results: Option<PathBuf>,
    /// Measures nothing, and makes the tables and the chart from this file of results
    #[arg(long, exclusive = true)]
    report: Option<PathBuf>,
}

fn is_chosen(chosen: &[String], name: &str) -> bool {
    chosen.is_empty() || chosen.iter().any(|choice| choice == name)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(path) = &options.report {
        return present(path);
    }
    let site = Site::open(options).await?;
    let path = site.options.results.clone().unwrap_or_else(|| site.programs.join("results.tsv"));
    let mut results = Results::default();
    let mut failures = 0;
    if site.options.warm_broker {
        warm_broker(&site).await?;
    }
    for row in ROWS.iter().filter(|row| is_chosen(&site.options.rows, row.name)) {
        if row.uses_tls && site.options.tls_bootstrap.is_none() {
            eprintln!("{}: left out, for want of --tls-bootstrap", row.name);
            continue;
        }
        failures += measure(&site, row, &mut results).await?;
        results.save(&path)?;
    }
    results.save(&path)?;
    present(&path)?;
    ensure!(failures == 0, "{failures} runs failed, and are missing from the figures");
    Ok(())
}

/// Takes the broker's compiler through each kind of request.
async fn warm_broker(site: &Site) -> Result<()> {
    eprintln!("warming the broker");
    for row in ROWS.iter().filter(|row| row.warms_broker && is_chosen(&site.options.rows, row.name)) {
        let heat = Heat::prepare(site, row).await?;
        for _ in 0..3 {
            heat.run(SEMEL).await.with_context(|| format!("could not warm the broker with {}", row.name))?;
        }
        heat.clear().await?;
    }
    Ok(())
}

/// Returns how many runs failed.
async fn measure(site: &Site, row: &Row, results: &mut Results) -> Result<u32> {
    let mut contenders = row.contenders().to_vec();
    contenders.retain(|name| is_chosen(&site.options.contenders, name));
    if contenders.is_empty() {
        return Ok(0);
    }
    let heat = Heat::prepare(site, row).await?;
    let mut failures = 0;
    for _ in 0..site.options.rounds.min(row.most_rounds) {
        for contender in &contenders {
            match heat.run(contender).await {
                Ok(sample) if sample.is_empty() => {}
                Ok(sample) => {
                    let figures: Vec<_> = sample.iter().map(|(metric, value)| metric.show(*value)).collect();
                    eprintln!("{:<24} {contender:<9} {}", row.name, figures.join("  "));
                    results.add(row.name, contender, &sample);
                }
                Err(error) => {
                    eprintln!("{:<24} {contender:<9} FAILED: {error:#}", row.name);
                    failures += 1;
                }
            }
        }
        // So that nobody always follows a row's preparation.
        contenders.rotate_left(1);
    }
    heat.clear().await?;
    Ok(failures)
}

fn present(path: &Path) -> Result<()> {
    let results = Results::load(path)?;
    print!("{}", report::tables(&results));
    let chart = path.with_extension("svg");
    std::fs::write(&chart, chart::draw(&results)).with_context(|| format!("cannot write {}", chart.display()))?;
    eprintln!("The results are in {}, and the chart in {}", path.display(), chart.display());
    Ok(())
}
