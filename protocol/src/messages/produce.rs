//! Appends record batches to partitions.

use super::prelude::*;
use super::{LeaderIdAndEpoch, NodeEndpoint};

messages! {
    struct ProduceRequest {
        transactional_id: Option<String>,
        acks: i16,
        timeout_ms: i32,
        topic_data: Vec<TopicProduceData>,
    }

    struct TopicProduceData {
        name: String [..=12],
        topic_id: TopicId [13..],
        partition_data: Vec<PartitionProduceData>,
    }

    struct PartitionProduceData {
        index: i32,
        records: Option<Bytes>,
    }

    struct ProduceResponse {
        responses: Vec<TopicProduceResponse>,
        throttle_time_ms: i32,
        node_endpoints: Vec<NodeEndpoint> [10.., tag 0],
    }

    struct TopicProduceResponse {
        name: String [..=12],
        topic_id: TopicId [13..],
        partition_responses: Vec<PartitionProduceResponse>,
    }

    struct PartitionProduceResponse {
        index: i32,
        error_code: ErrorCode,
        base_offset: Offset,
        log_append_time_ms: i64 = -1,
        log_start_offset: Offset [5..] = Offset::NONE,
        record_errors: Vec<BatchIndexAndErrorMessage> [8..],
        error_message: Option<String> [8..],
        current_leader: LeaderIdAndEpoch [10.., tag 0],
    }

    struct BatchIndexAndErrorMessage {
        batch_index: i32,
        batch_index_error_message: Option<String>,
    }
}
