//! Finds where a leader epoch ended, to detect truncation.

use super::prelude::*;

messages! {
    struct OffsetForLeaderEpochRequest {
        replica_id: BrokerId [3..] = BrokerId(-2),
        topics: Vec<OffsetForLeaderTopic>,
    }

    struct OffsetForLeaderTopic {
        topic: String,
        partitions: Vec<OffsetForLeaderPartition>,
    }

    struct OffsetForLeaderPartition {
        partition: i32,
        current_leader_epoch: LeaderEpoch = LeaderEpoch::NONE,
        leader_epoch: LeaderEpoch,
    }

    struct OffsetForLeaderEpochResponse {
        throttle_time_ms: i32,
        topics: Vec<OffsetForLeaderTopicResult>,
    }

    struct OffsetForLeaderTopicResult {
        topic: String,
        partitions: Vec<EpochEndOffset>,
    }

    struct EpochEndOffset {
        error_code: ErrorCode,
        partition: i32,
        leader_epoch: LeaderEpoch = LeaderEpoch::NONE,
        end_offset: Offset = Offset::NONE,
    }
}
