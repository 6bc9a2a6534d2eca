//! A group's offsets: reading them, measuring its lag, and resetting them.

use std::collections::{BTreeMap, BTreeSet};

use semel_protocol::messages::{
    OffsetCommitRequest, OffsetCommitRequestPartition, OffsetCommitRequestTopic, OffsetCommitResponse,
    OffsetFetchRequest, OffsetFetchResponse,
};
use semel_protocol::{ErrorCode, Offset};

use super::offsets::{check_offset, refusal};
use super::{Admin, OffsetAt};
use crate::acl::Operation;
use crate::connection::Terms;
use crate::error::{Error, ErrorExt, ErrorKind};
use crate::topic::{TopicPartition, by_topic};

/// How far a group is behind in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Lag {
    /// The next offset that the group will read, if it has committed one.
    pub committed: Option<Offset>,
    /// The high watermark, if the partition has a leader.
    pub end: Option<Offset>,
}

impl Lag {
    /// How many offsets lie between the two. Transaction markers and aborted records have offsets too.
    pub fn offsets(&self) -> Option<u64> {
        Some(u64::try_from(self.end?.0 - self.committed?.0).unwrap_or(0))
    }
}

impl Admin {
    /// The offsets that a group has committed, if any. It does not wait for those that a transaction has pending.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: it changes nothing.
    pub async fn committed_offsets(&self, group: &str) -> Result<BTreeMap<TopicPartition, Offset>, Error> {
        let coordinator = &self.coordinator_of(group)?;
        let request = &OffsetFetchRequest { group_id: group.into(), topics: None, ..Default::default() };
        self.retry(format!("read the offsets of the group {group:?}"), |deadline| async move {
            // Later versions only add what members need.
            let terms = Terms::until(deadline).versions(2..=7);
            let mut offsets = BTreeMap::new();
            for topic in coordinator.call(request, terms, |it: &OffsetFetchResponse| it.error_code).await?.topics {
                for answer in topic.partitions {
                    let partition = TopicPartition::new(&*topic.name, answer.partition_index);
                    Error::check(answer.error_code).map_err(|error| refusal(error, Operation::Describe, &partition))?;
                    offsets.extend(answer.committed_offset.known().map(|offset| (partition, offset)));
                }
            }
            Ok(offsets)
        })
        .await
    }

    /// A group's lag in each partition that it has committed, or that one of its members has.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: it changes nothing.
    pub async fn lag(&self, group: &str) -> Result<BTreeMap<TopicPartition, Lag>, Error> {
        let members = self.describe_group(group).await?.members;
        let committed = self.committed_offsets(group).await?;
        let mut partitions = BTreeSet::from_iter(committed.keys().cloned());
        partitions.extend(members.into_iter().flat_map(|member| member.assignment));
        let partitions = &partitions;
        let find_ends = |deadline| async move {
            let mut by_leader = BTreeMap::<_, Vec<_>>::new();
            for (partition, leader) in self.leaders(partitions, deadline).await? {
                match leader {
                    Ok(Some(leader)) => by_leader.entry(leader).or_default().push(partition),
                    Err(error) if error.code() != Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => return Err(error),
                    // One partition that is down or deleted must not hide the others.
                    _ => {}
                }
            }
            self.offsets_from(by_leader, OffsetAt::End, deadline).await
        };
        let ends = self.retry(format!("find the lag of the group {group:?}"), find_ends).await?;
        let lag = |partition| Lag { committed: committed.get(partition).copied(), end: ends.get(partition).copied() };
        Ok(partitions.iter().map(|partition| (partition.clone(), lag(partition))).collect())
    }

    /// Sets the next offsets that a group reads, and creates the group if need be. It must have no members.
    ///
    /// [`offsets`](Self::offsets) finds the offsets of a time, the beginning or the end. A worker pool's or a
    /// pipeline's commit map is lost in each partition that is reset.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the offsets may or may not be set.
    pub async fn reset_offsets(
        &self,
        group: &str,
        offsets: impl IntoIterator<Item = (TopicPartition, Offset)>,
    ) -> Result<(), Error> {
        let (coordinator, offsets) = (&self.coordinator_of(group)?, BTreeMap::from_iter(offsets));
        offsets.iter().try_for_each(|(partition, offset)| check_offset(partition, *offset))?;
        let (request, partitions) = (&commit(group, &offsets), &BTreeSet::from_iter(offsets.into_keys()));
        self.retry(format!("reset the offsets of the group {group:?}"), |deadline| async move {
            // The coordinator would store the others, and leave the reset half done.
            self.leaders(partitions, deadline).await?.into_iter().try_for_each(|(_, known)| known.map(drop))?;
            let code = |response: &_| first_refusal(response).map_or(ErrorCode::NONE, |(_, code)| code);
            let (response, verdict) =
                coordinator.exchange(request, Terms::until(deadline).versions(2..=9), code).await?;
            verdict.map_err(|error| match first_refusal(&response) {
                _ if error.kind() == ErrorKind::Rebalanced => {
                    error.becomes(ErrorKind::Rejected, "it has members; stop them first")
                }
                Some((partition, _)) => refusal(error, Operation::Read, &partition),
                None => error,
            })
        })
        .await
    }
}

fn commit(group: &str, offsets: &BTreeMap<TopicPartition, Offset>) -> OffsetCommitRequest {
    let entries = offsets.iter().map(|(partition, &committed_offset)| {
        let partition_index = partition.partition();
        (partition, OffsetCommitRequestPartition { partition_index, committed_offset, ..Default::default() })
    });
    let topic = |(name, partitions)| OffsetCommitRequestTopic { name, partitions, ..Default::default() };
    OffsetCommitRequest { group_id: group.into(), topics: by_topic(entries).map(topic).collect(), ..Default::default() }
}

fn first_refusal(response: &OffsetCommitResponse) -> Option<(TopicPartition, ErrorCode)> {
    response.topics.iter().find_map(|topic| {
        let refused = topic.partitions.iter().find(|partition| partition.error_code.is_error())?;
        Some((TopicPartition::new(&*topic.name, refused.partition_index), refused.error_code))
    })
}
