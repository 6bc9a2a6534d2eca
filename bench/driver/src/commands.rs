//! The `semel` command and kcat, each measured from its start to its exit.

use std::fs::{self, File};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use tokio::process::Command;
use tokio::time::{Instant, sleep};

use crate::check::{Roll, read_back};
use crate::contender::{Cost, PATIENCE, SEMEL, peak_bytes};
use crate::heat::Heat;
use crate::results::{Metric, Sample};
use crate::rows::Kind;
use crate::site::Topic;

const TEXT: &str = " is paid and packed";

/// Writes the file of lines. For a row that consumes, it returns a topic that holds them.
pub async fn prepare(heat: &Heat<'_>) -> Result<Option<Topic>> {
    let lines: String = (0..heat.records).map(|number| format!("{number:09}{TEXT}\n")).collect();
    fs::write(heat.site.file("lines"), lines)?;
    if heat.row.kind == Kind::ProduceCommand {
        return Ok(None);
    }
    let topic = heat.site.create_topic(heat.row.partitions).await?;
    produce(heat, SEMEL, &topic).await?;
    Ok(Some(topic))
}

pub async fn run(heat: &Heat<'_>, contender: &str, input: Option<&Topic>, output: Option<&Topic>) -> Result<Sample> {
    let cost = match output {
        Some(output) => produce(heat, contender, output).await?,
        None => consume(heat, contender, input.context("the row has no topic")?).await?,
    };
    Ok(Metric::of(&cost, heat.records))
}

async fn produce(heat: &Heat<'_>, contender: &str, topic: &Topic) -> Result<Cost> {
    let kcat = ["-P", "-X", "enable.idempotence=true", "-X", "batch.size=262144", "-l"];
    let mut command = command(heat, contender, topic, &["produce"], &kcat);
    let cost = measure(command.arg(heat.site.file("lines"))).await?;
    read_back(heat.site, topic, heat.records, |message| number_in(std::str::from_utf8(message.value()?).ok()?)).await?;
    Ok(cost)
}

async fn consume(heat: &Heat<'_>, contender: &str, topic: &Topic) -> Result<Cost> {
    let kcat = ["-C", "-e", "-q", "-X", "check.crcs=true"];
    let printed = heat.site.file("printed");
    let cost =
        measure(command(heat, contender, topic, &["consume", "-e"], &kcat).stdout(File::create(&printed)?)).await?;
    let mut roll = Roll::of(heat.records);
    fs::read_to_string(printed)?.lines().try_for_each(|line| roll.tick(number_in(line)))?;
    roll.close()?;
    Ok(cost)
}

fn number_in(line: &str) -> Option<u64> {
    line.strip_suffix(TEXT)?.parse().ok()
}

fn command(heat: &Heat<'_>, contender: &str, topic: &Topic, semel: &[&str], kcat: &[&str]) -> Command {
    let (program, arguments) =
        if contender == SEMEL { (heat.site.programs.join(SEMEL), semel) } else { (contender.into(), kcat) };
    let mut command = Command::new(program);
    command.args(arguments).args(["-b", &heat.site.bootstrap, "-t", &topic.name]);
    command.stdin(Stdio::null()).kill_on_drop(true);
    command
}

async fn measure(command: &mut Command) -> Result<Cost> {
    let (cpu_before, started) = (cpu_of_children()?, Instant::now());
    let mut child = command.spawn().with_context(|| format!("cannot run {:?}", command.as_std().get_program()))?;
    let id = child.id().context("it has ended")?;
    let mut peak = 0;
    // A process that has ended has no figure for memory, so that is read while it runs.
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            () = sleep(Duration::from_millis(2)) => peak = peak_bytes(id).unwrap_or(peak),
        }
        ensure!(started.elapsed() < PATIENCE, "it is stuck");
    };
    ensure!(status.success(), "it ended with {status}");
    Ok(Cost { elapsed: started.elapsed(), cpu: cpu_of_children()? - cpu_before, peak_bytes: peak })
}

fn cpu_of_children() -> Result<Duration> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok(Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64))
}
