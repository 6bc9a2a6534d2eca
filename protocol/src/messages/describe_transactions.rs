//! Reports the state of transactional ids.

use super::prelude::*;

messages! {
    struct DescribeTransactionsRequest {
        transactional_ids: Vec<String>,
    }

    struct DescribeTransactionsResponse {
        throttle_time_ms: i32,
        transaction_states: Vec<TransactionState>,
    }

    struct TransactionState {
        error_code: ErrorCode,
        transactional_id: String,
        transaction_state: String,
        transaction_timeout_ms: i32,
        transaction_start_time_ms: i64,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        topics: Vec<TopicData>,
    }

    struct TopicData {
        topic: String,
        partitions: Vec<i32>,
    }
}
