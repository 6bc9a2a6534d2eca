//! `semel groups`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use clap::{Args, Subcommand};
use semel::admin::{GroupDescription, GroupListing, Lag, MemberDescription, OffsetAt};
use semel::{ErrorCode, TopicPartition};
use serde_json::{Value, json};

use crate::connection::Connection;
use crate::flags::ExecuteFlag;
use crate::output::{self, count, or_dash};
use crate::place::{self, Place};
use crate::reach;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Groups {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    list: List,
}

#[derive(Subcommand)]
enum Command {
    /// List the groups, which is the default
    List(List),
    /// Show a group's state, its members, and its lag in each partition
    Describe(Describe),
    /// Set the offsets of a group that has no members
    Reset(Reset),
    /// Delete groups that have no members, with their offsets
    Delete(Delete),
}

impl Groups {
    pub async fn run(self) -> anyhow::Result<()> {
        match self.command.unwrap_or(Command::List(self.list)) {
            Command::List(command) => command.run().await,
            Command::Describe(command) => command.run().await,
            Command::Reset(command) => command.run().await,
            Command::Delete(command) => command.run().await,
        }
    }
}

#[derive(Args)]
struct List {
    /// Print one JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl List {
    async fn run(self) -> anyhow::Result<()> {
        let groups = reach::admin(&self.connection).await?.list_groups().await?;
        let rows =
            groups.into_iter().map(|GroupListing { id, kind, state, .. }| [id, kind.to_string(), state.to_string()]);
        if self.json {
            return output::json(
                &rows.map(|[id, kind, state]| json!({ "group": id, "kind": kind, "state": state })).collect(),
            );
        }
        output::headed_table(["GROUP", "KIND", "STATE"], rows)
    }
}

#[derive(Args)]
struct Describe {
    /// The group
    #[arg(short = 'G', long)]
    group: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

impl Describe {
    async fn run(self) -> anyhow::Result<()> {
        let admin = reach::admin(&self.connection).await?;
        let (group, lag) = tokio::try_join!(admin.describe_group(&self.group), admin.lag(&self.group))?;
        if self.json { output::json(&as_json(&group, &lag)) } else { print_tables(&group, &lag) }
    }
}

fn owners(group: &GroupDescription) -> BTreeMap<&TopicPartition, &str> {
    group.members.iter().flat_map(|member| member.assignment.iter().map(|it| (it, member.id.as_str()))).collect()
}

fn total(lag: &BTreeMap<TopicPartition, Lag>) -> Option<u64> {
    lag.values().filter_map(Lag::offsets).reduce(u64::saturating_add)
}

fn print_tables(group: &GroupDescription, lag: &BTreeMap<TopicPartition, Lag>) -> anyhow::Result<()> {
    let (kind, state, assignor) = (group.kind.to_string(), group.state.to_string(), or_dash(group.assignor.as_ref()));
    let summary = [group.id.clone(), kind, state, assignor, group.members.len().to_string(), or_dash(total(lag))];
    output::headed_table(["GROUP", "KIND", "STATE", "ASSIGNOR", "MEMBERS", "LAG"], [summary])?;
    if !group.members.is_empty() {
        let row = |member: &MemberDescription| {
            let MemberDescription { id, instance_id, client_id, host, assignment, .. } = member.clone();
            [id, or_dash(instance_id), client_id, host, assignment.len().to_string()]
        };
        output::line("")?;
        output::headed_table(["MEMBER", "INSTANCE", "CLIENT", "HOST", "PARTITIONS"], group.members.iter().map(row))?;
    }
    let owners = owners(group);
    let rows = lag.iter().map(|(partition, lag)| {
        let (topic, number) = (partition.topic().to_owned(), partition.partition().to_string());
        [
            topic,
            number,
            or_dash(lag.committed),
            or_dash(lag.end),
            or_dash(lag.offsets()),
            or_dash(owners.get(partition)),
        ]
    });
    output::line("")?;
    output::headed_table(["TOPIC", "PARTITION", "COMMITTED", "END", "LAG", "MEMBER"], rows)
}

fn as_json(group: &GroupDescription, lag: &BTreeMap<TopicPartition, Lag>) -> Value {
    let owners = owners(group);
    let members = group.members.iter().map(|member| {
        json!({ "member": member.id, "instance": member.instance_id, "client": member.client_id, "host": member.host })
    });
    let partitions = lag.iter().map(|(partition, lag)| {
        json!({
            "topic": partition.topic(),
            "partition": partition.partition(),
            "committed": lag.committed.map(|offset| offset.0),
            "end": lag.end.map(|offset| offset.0),
            "lag": lag.offsets(),
            "member": owners.get(partition),
        })
    });
    json!({
        "group": group.id,
        "kind": group.kind.to_string(),
        "state": group.state.to_string(),
        "assignor": group.assignor,
        "lag": total(lag),
        "members": Value::from_iter(members),
        "partitions": Value::from_iter(partitions),
    })
}

#[derive(Args)]
struct Reset {
    /// The group, which is created if need be
    #[arg(short = 'G', long)]
    group: String,
    /// A topic, which may be repeated
    #[arg(short, long = "topic", value_name = "TOPIC", required = true)]
    topics: Vec<String>,
    /// Reset only this partition
    #[arg(short, long, value_name = "NUMBER")]
    partition: Option<i32>,
    #[arg(short, long, value_name = "PLACE", allow_negative_numbers = true)]
    #[arg(help = format!("Where the group is to go on in each partition: {}", place::HELP))]
    offset: Place,
    #[command(flatten)]
    execute: ExecuteFlag,
    #[command(flatten)]
    connection: Connection,
}

impl Reset {
    async fn run(self) -> anyhow::Result<()> {
        let admin = reach::admin(&self.connection).await?;
        match admin.describe_group(&self.group).await {
            Err(error) if error.code() == Some(ErrorCode::GROUP_ID_NOT_FOUND) => {
                tracing::warn!("there is no group {:?} yet", self.group);
            }
            group => ensure_empty(&group?)?,
        }
        let partitions = reach::partitions(&admin, &self.topics, self.partition).await?;
        // From the high watermark, the group would start in the middle of a transaction that has yet to commit.
        let offsets = self.offset.offsets(&admin, &partitions, OffsetAt::StableEnd).await?;
        let committed = admin.committed_offsets(&self.group).await?;
        let rows = offsets.iter().map(|(partition, offset)| {
            let (topic, number) = (partition.topic().to_owned(), partition.partition().to_string());
            [topic, number, or_dash(committed.get(partition)), offset.to_string()]
        });
        if !self.execute.allows(|| output::headed_table(["TOPIC", "PARTITION", "COMMITTED", "AFTERWARDS"], rows))? {
            return Ok(());
        }
        let reset = count(offsets.len() as u64, "offset");
        admin.reset_offsets(&self.group, offsets).await?;
        output::line(format_args!("Reset {reset}."))
    }
}

#[derive(Args)]
struct Delete {
    /// A group, which may be repeated
    #[arg(short = 'G', long = "group", value_name = "GROUP", required = true)]
    groups: Vec<String>,
    #[command(flatten)]
    execute: ExecuteFlag,
    #[command(flatten)]
    connection: Connection,
}

impl Delete {
    async fn run(self) -> anyhow::Result<()> {
        let admin = reach::admin(&self.connection).await?;
        // All are checked first, so that one mistyped name stops the whole command.
        let (groups, mut rows) = (BTreeSet::from_iter(self.groups), Vec::new());
        for group in &groups {
            ensure_empty(&admin.describe_group(group).await?)?;
            let committed = admin.committed_offsets(group).await?;
            let topics = Vec::from_iter(BTreeSet::from_iter(committed.keys().map(TopicPartition::topic)));
            rows.push([group.clone(), committed.len().to_string(), topics.join(",")]);
        }
        if !self.execute.allows(|| output::headed_table(["GROUP", "OFFSETS", "TOPICS"], rows))? {
            return Ok(());
        }
        for group in &groups {
            admin.delete_group(group).await?;
        }
        output::line(format_args!("Deleted {}.", count(groups.len() as u64, "group")))
    }
}

fn ensure_empty(group: &GroupDescription) -> anyhow::Result<()> {
    let members = count(group.members.len() as u64, "member");
    ensure!(group.members.is_empty(), "the group {:?} has {members}; stop them first", group.id);
    Ok(())
}
