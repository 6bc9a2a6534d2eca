//! Commits or aborts a transaction.

use super::prelude::*;

messages! {
    struct EndTxnRequest {
        transactional_id: String,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        committed: bool,
    }

    struct EndTxnResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        producer_id: ProducerId [5..] = ProducerId::NONE,
        producer_epoch: ProducerEpoch [5..] = ProducerEpoch::NONE,
    }
}
