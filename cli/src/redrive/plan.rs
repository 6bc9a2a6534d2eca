//! A first reading of the dead letters, which finds what would go wrong before any is sent.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use anyhow::bail;
use semel::{Admin, Consumer, Message, Offset, Timestamp, TopicPartition};

use super::letter::DeadLetter;
use crate::backlog::{Backlog, unreadable_at};
use crate::{clock, output};

/// Kafka's default for `offsets.retention.minutes`.
const OFFSETS_RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Default)]
pub struct Plan {
    pub destinations: BTreeMap<String, Destination>,
    /// How many records name no original topic, and where the first is.
    pub foreign: Option<(u64, TopicPartition, Offset)>,
    /// Where each partition was read from.
    pub starts: BTreeMap<TopicPartition, Offset>,
    /// Why a partition is read only in part.
    pub unreadable: Option<semel::Error>,
    /// The time of the first record to send from each partition.
    firsts: BTreeMap<TopicPartition, Timestamp>,
}

#[derive(Default)]
pub struct Destination {
    pub partitions: usize,
    letters: u64,
    latest_cause: Vec<u8>,
}

impl Plan {
    /// Cuts `to_send` short at any batch that cannot be read, since skipping that would skip the letters before it too.
    pub async fn make(to_send: &mut Backlog, mut consumer: Consumer, admin: &Admin) -> anyhow::Result<Self> {
        let (mut plan, mut backlog) = (Self::default(), to_send.clone());
        for partition in backlog.unread() {
            plan.starts.insert(partition.clone(), consumer.position(partition).await?);
        }
        while !backlog.is_read() {
            match backlog.poll(&mut consumer).await {
                Ok(portion) => portion.iter().flat_map(|it| &it.messages).for_each(|message| plan.add(message)),
                Err(error) => {
                    let Some((partition, end)) = unreadable_at(&error, &mut consumer).await else { bail!(error) };
                    backlog.cut(partition, end);
                    to_send.cut(partition, end);
                    plan.unreadable.get_or_insert(error);
                }
            }
        }
        for (topic, destination) in &mut plan.destinations {
            destination.partitions = admin.describe_topic(topic).await?.partitions.len();
        }
        Ok(plan)
    }

    fn add(&mut self, message: &Message) {
        let Some(letter) = DeadLetter::of(message) else {
            self.foreign.get_or_insert_with(|| (0, message.topic_partition().clone(), message.offset())).0 += 1;
            return;
        };
        self.firsts.entry(message.topic_partition().clone()).or_insert(message.timestamp());
        let destination = self.destinations.entry(letter.topic.to_owned()).or_default();
        destination.letters += 1;
        letter.cause().clone_into(&mut destination.latest_cause);
    }

    pub fn show(&self) -> anyhow::Result<()> {
        let rows = self.destinations.iter().map(|(topic, it)| {
            [topic.clone().into_bytes(), it.letters.to_string().into_bytes(), it.latest_cause.clone()]
        });
        output::headed_table(["TOPIC", "DEAD LETTERS", "LATEST CAUSE"], rows)
    }

    /// Kafka forgets an idle group's offsets, after which dead letters that were sent would look new. An offset is
    /// younger than the records before it, so only a partition whose first record is older than that can be in doubt.
    pub async fn check_progress(&self, admin: &Admin, group: &str) -> anyhow::Result<()> {
        let (committed, retention) = (admin.committed_offsets(group).await?, offsets_retention(admin).await);
        let is_in_doubt = |partition, first| !committed.contains_key(partition) && clock::age(first) >= retention;
        let Some((partition, first)) = self.firsts.iter().find(|(partition, first)| is_in_doubt(*partition, **first))
        else {
            return Ok(());
        };
        bail!(
            "{partition} has dead letters from {}, and Kafka keeps a redrive's progress for only {}, so they may have \
             been sent before. Say where to start, with `semel groups reset -G {group} -t {} -p {} -o PLACE --execute`",
            humantime::format_rfc3339_seconds(SystemTime::from(Timestamp::from_millis(first.as_millis().max(0)))),
            humantime::format_duration(retention),
            partition.topic(),
            partition.partition(),
        )
    }
}

/// Managed clusters often refuse to show it.
async fn offsets_retention(admin: &Admin) -> Duration {
    let read = async {
        let broker = admin.describe_cluster().await.ok()?.brokers.first()?.id;
        let minutes = admin.broker_configs(broker).await.ok()?.remove("offsets.retention.minutes")?.value?;
        Some(Duration::from_secs(60) * minutes.parse().ok()?)
    };
    read.await.unwrap_or(OFFSETS_RETENTION)
}
