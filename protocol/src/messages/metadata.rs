//! Describes brokers, topics and their leaders.

use super::prelude::*;

messages! {
    struct MetadataRequest {
        topics: Option<Vec<MetadataRequestTopic>>,
        allow_auto_topic_creation: bool [4..] = true,
        include_cluster_authorized_operations: bool [8..=10],
        include_topic_authorized_operations: bool [8..],
    }

    struct MetadataRequestTopic {
        topic_id: TopicId [10..],
        name: Option<String>,
    }

    struct MetadataResponse {
        throttle_time_ms: i32 [3..],
        brokers: Vec<MetadataResponseBroker>,
        cluster_id: Option<String> [2..],
        controller_id: BrokerId = BrokerId::NONE,
        topics: Vec<MetadataResponseTopic>,
        cluster_authorized_operations: i32 [8..=10] = i32::MIN,
        error_code: ErrorCode [13..],
    }

    struct MetadataResponseBroker {
        node_id: BrokerId,
        host: String,
        port: i32,
        rack: Option<String>,
    }

    struct MetadataResponseTopic {
        error_code: ErrorCode,
        name: Option<String>,
        topic_id: TopicId [10..],
        is_internal: bool,
        partitions: Vec<MetadataResponsePartition>,
        topic_authorized_operations: i32 [8..] = i32::MIN,
    }

    struct MetadataResponsePartition {
        error_code: ErrorCode,
        partition_index: i32,
        leader_id: BrokerId,
        leader_epoch: LeaderEpoch [7..] = LeaderEpoch::NONE,
        replica_nodes: Vec<BrokerId>,
        isr_nodes: Vec<BrokerId>,
        offline_replicas: Vec<BrokerId> [5..],
    }
}
