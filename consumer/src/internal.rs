//! What the transactions crate needs. Nothing here is stable.
#![allow(missing_docs, reason = "the fields are those of a commit request")]

use semel_client::{Error, Offset, TopicPartition};
use semel_protocol::LeaderEpoch;

use crate::Offsets;
use crate::offsets::Claim;

/// Offsets, with the membership under which their oldest record was handed out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupOffsets {
    pub group: String,
    /// -1 for a manual assignment.
    pub generation: i32,
    /// Empty for a manual assignment.
    pub member_id: String,
    pub instance_id: Option<String>,
    /// Sorted by partition.
    pub partitions: Vec<PartitionOffset>,
}

/// The next offset to read in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartitionOffset {
    pub partition: TopicPartition,
    pub offset: Offset,
    pub leader_epoch: LeaderEpoch,
    pub metadata: Option<String>,
}

/// Gives `None` for empty offsets, and an error if their consumer has no group or they come from several consumers.
pub fn group_offsets(offsets: Offsets) -> Result<Option<GroupOffsets>, Error> {
    let Some(Claim { group, membership, partitions }) = offsets.into_claim()? else { return Ok(None) };
    let partitions = partitions.into_iter().map(|(partition, progress)| PartitionOffset {
        partition,
        offset: progress.offset,
        leader_epoch: progress.leader_epoch,
        metadata: progress.metadata,
    });
    let member = membership.member().clone();
    Ok(Some(GroupOffsets {
        group,
        generation: member.generation.0,
        member_id: member.id,
        instance_id: member.instance_id,
        partitions: partitions.collect(),
    }))
}
