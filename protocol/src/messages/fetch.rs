//! Reads record batches from partitions.

use super::prelude::*;
use super::{LeaderIdAndEpoch, NodeEndpoint};

messages! {
    struct FetchRequest {
        cluster_id: Option<String> [12.., tag 0],
        replica_id: BrokerId [..=14] = BrokerId::NONE,
        replica_state: ReplicaState [15.., tag 1],
        max_wait_ms: i32,
        min_bytes: i32,
        max_bytes: i32 = i32::MAX,
        isolation_level: i8,
        session_id: i32 [7..],
        session_epoch: i32 [7..] = -1,
        topics: Vec<FetchTopic>,
        forgotten_topics_data: Vec<ForgottenTopic> [7..],
        rack_id: String [11..],
    }

    struct ReplicaState {
        replica_id: BrokerId = BrokerId::NONE,
        replica_epoch: i64 = -1,
    }

    struct FetchTopic {
        topic: String [..=12],
        topic_id: TopicId [13..],
        partitions: Vec<FetchPartition>,
    }

    struct FetchPartition {
        partition: i32,
        current_leader_epoch: LeaderEpoch [9..] = LeaderEpoch::NONE,
        fetch_offset: Offset,
        last_fetched_epoch: LeaderEpoch [12..] = LeaderEpoch::NONE,
        log_start_offset: Offset [5..] = Offset::NONE,
        partition_max_bytes: i32,
        replica_directory_id: Uuid [17.., tag 0],
        high_watermark: Offset [18.., tag 1] = Offset(i64::MAX),
    }

    struct ForgottenTopic {
        topic: String [..=12],
        topic_id: TopicId [13..],
        partitions: Vec<i32>,
    }

    struct FetchResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode [7..],
        session_id: i32 [7..],
        responses: Vec<FetchableTopicResponse>,
        node_endpoints: Vec<NodeEndpoint> [16.., tag 0],
    }

    struct FetchableTopicResponse {
        topic: String [..=12],
        topic_id: TopicId [13..],
        partitions: Vec<PartitionData>,
    }

    struct PartitionData {
        partition_index: i32,
        error_code: ErrorCode,
        high_watermark: Offset,
        last_stable_offset: Offset = Offset::NONE,
        log_start_offset: Offset [5..] = Offset::NONE,
        diverging_epoch: DivergingEpoch [12.., tag 0],
        current_leader: LeaderIdAndEpoch [12.., tag 1],
        snapshot_id: SnapshotId [12.., tag 2],
        aborted_transactions: Option<Vec<AbortedTransaction>>,
        preferred_read_replica: BrokerId [11..] = BrokerId::NONE,
        records: Option<Bytes>,
    }

    struct DivergingEpoch {
        epoch: i32 = -1,
        end_offset: Offset = Offset::NONE,
    }

    struct SnapshotId {
        end_offset: Offset = Offset::NONE,
        epoch: i32 = -1,
    }

    struct AbortedTransaction {
        producer_id: ProducerId,
        first_offset: Offset,
    }
}
