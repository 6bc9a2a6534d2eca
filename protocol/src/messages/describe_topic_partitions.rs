//! Describes topics a page at a time, with their eligible leader replicas (KIP-966).

use super::prelude::*;

messages! {
    struct DescribeTopicPartitionsRequest {
        topics: Vec<DescribeTopicPartitionsTopic>,
        response_partition_limit: i32 = 2000,
        cursor: Option<PartitionCursor>,
    }

    struct DescribeTopicPartitionsTopic {
        name: String,
    }

    struct PartitionCursor {
        topic_name: String,
        partition_index: i32,
    }

    struct DescribeTopicPartitionsResponse {
        throttle_time_ms: i32,
        topics: Vec<DescribeTopicPartitionsResponseTopic>,
        next_cursor: Option<PartitionCursor>,
    }

    struct DescribeTopicPartitionsResponseTopic {
        error_code: ErrorCode,
        name: Option<String>,
        topic_id: TopicId,
        is_internal: bool,
        partitions: Vec<DescribeTopicPartitionsResponsePartition>,
        topic_authorized_operations: i32 = i32::MIN,
    }

    struct DescribeTopicPartitionsResponsePartition {
        error_code: ErrorCode,
        partition_index: i32,
        leader_id: BrokerId,
        leader_epoch: LeaderEpoch = LeaderEpoch::NONE,
        replica_nodes: Vec<BrokerId>,
        isr_nodes: Vec<BrokerId>,
        eligible_leader_replicas: Option<Vec<BrokerId>>,
        last_known_elr: Option<Vec<BrokerId>>,
        offline_replicas: Vec<BrokerId>,
    }
}

nullable_struct!(PartitionCursor);
