//! Reading what some partitions hold now, and no more.

use std::collections::BTreeMap;
use std::time::Duration;

use semel::admin::OffsetAt;
use semel::{Admin, Batch, Consumer, ErrorKind, Message, Offset, Offsets, TopicPartition};
use tokio::time::timeout;

/// Markers and aborted records move a consumer's position without a message, so it is looked at this often.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

pub struct Backlog {
    /// The end of each partition that has not been read up to it.
    ends: BTreeMap<TopicPartition, Offset>,
}

impl Backlog {
    pub async fn up_to(end: OffsetAt, admin: &Admin, partitions: &[TopicPartition]) -> anyhow::Result<Self> {
        // In this order, the one lies before the other only at a transaction.
        let written = admin.offsets(partitions.to_vec(), OffsetAt::End).await?;
        let ends = admin.offsets(partitions.to_vec(), end).await?;
        for ((partition, end), _) in ends.iter().zip(written.values()).filter(|((_, end), written)| end < written) {
            tracing::warn!("{partition} has an open transaction, so it is read only up to offset {end}");
        }
        Ok(Self { ends })
    }

    pub fn end_by(&mut self, limits: &BTreeMap<TopicPartition, Offset>) {
        for (partition, end) in &mut self.ends {
            *end = limits.get(partition).map_or(*end, |limit| *limit.min(end));
        }
    }

    pub fn is_read(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn unread(&self) -> impl Iterator<Item = &TopicPartition> {
        self.ends.keys()
    }

    /// Waits a moment for messages. Those that are newer than the backlog are left out.
    ///
    /// Cancel safe.
    pub async fn poll(&mut self, consumer: &mut Consumer) -> Result<Option<Portion>, semel::Error> {
        for partition in consumer.assignment() {
            let Some(&end) = self.ends.get(&partition) else { continue };
            match consumer.position(&partition).await {
                Ok(position) if position >= end => {
                    self.ends.remove(&partition);
                    // It fails only if the partition has left, which stops its messages as well.
                    drop(consumer.pause(&partition));
                }
                Err(error) if error.kind() != ErrorKind::Rebalanced => return Err(error),
                _ => {}
            }
        }
        if self.is_read() {
            return Ok(None);
        }
        let Ok(batch) = timeout(LOOK_AGAIN, consumer.recv_batch()).await else { return Ok(None) };
        let mut portion = match batch {
            Ok(batch) => Portion::from(batch),
            Err(error) => {
                let Some((partition, position)) = unreadable_at(&error, consumer).await else { return Err(error) };
                let is_wanted = self.ends.get(partition).is_some_and(|end| position < *end);
                return if is_wanted { Err(error) } else { Ok(None) };
            }
        };
        let end_of = |message: &Message| self.ends.get(message.topic_partition()).copied().unwrap_or(Offset(0));
        // The last of each run decides for most, which spares a look-up for each message.
        if lasts(&portion.messages).any(|last| last.offset() >= end_of(last)) {
            portion.messages.retain(|message| message.offset() < end_of(message));
        }
        Ok(Some(portion))
    }
}

/// Where the consumer has stopped, if the error says that it cannot read on in a partition.
async fn unreadable_at<'a>(error: &'a semel::Error, consumer: &mut Consumer) -> Option<(&'a TopicPartition, Offset)> {
    // One with a code is a broker's refusal, such as that of a commit.
    let is_unreadable = matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Misconfigured) && error.code().is_none();
    let partition = error.partition().filter(|_| is_unreadable)?;
    Some((partition, consumer.position(partition).await.ok()?))
}

/// A batch that can be cut short.
pub struct Portion {
    pub messages: Vec<Message>,
}

impl From<Batch> for Portion {
    fn from(batch: Batch) -> Self {
        Self { messages: batch.into_iter().collect() }
    }
}

/// What to commit once the messages are dealt with.
pub fn offsets_of(messages: &[Message]) -> Offsets {
    let mut offsets = Offsets::new();
    lasts(messages).for_each(|message| offsets.add(message));
    offsets
}

/// The last message of each run from one partition.
fn lasts(messages: &[Message]) -> impl Iterator<Item = &Message> {
    messages.chunk_by(|a, b| a.topic_partition() == b.topic_partition()).filter_map(<[_]>::last)
}
