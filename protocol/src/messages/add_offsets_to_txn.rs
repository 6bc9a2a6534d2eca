//! Registers a group's offsets with a transaction.

use super::prelude::*;

messages! {
    struct AddOffsetsToTxnRequest {
        transactional_id: String,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        group_id: String,
    }

    struct AddOffsetsToTxnResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
    }
}
