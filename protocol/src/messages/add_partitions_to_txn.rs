//! Registers partitions with a transaction. Later versions pass only between brokers.

use super::prelude::*;

messages! {
    struct AddPartitionsToTxnRequest {
        v3_and_below_transactional_id: String,
        v3_and_below_producer_id: ProducerId,
        v3_and_below_producer_epoch: ProducerEpoch,
        v3_and_below_topics: Vec<AddPartitionsToTxnTopic>,
    }

    struct AddPartitionsToTxnTopic {
        name: String,
        partitions: Vec<i32>,
    }

    struct AddPartitionsToTxnResponse {
        throttle_time_ms: i32,
        results_by_topic_v3_and_below: Vec<AddPartitionsToTxnTopicResult>,
    }

    struct AddPartitionsToTxnTopicResult {
        name: String,
        results_by_partition: Vec<AddPartitionsToTxnPartitionResult>,
    }

    struct AddPartitionsToTxnPartitionResult {
        partition_index: i32,
        partition_error_code: ErrorCode,
    }
}
