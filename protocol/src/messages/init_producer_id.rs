//! Obtains a producer id and epoch, fencing any predecessor.

use super::prelude::*;

messages! {
    struct InitProducerIdRequest {
        transactional_id: Option<String>,
        transaction_timeout_ms: i32,
        producer_id: ProducerId [3..] = ProducerId::NONE,
        producer_epoch: ProducerEpoch [3..] = ProducerEpoch::NONE,
    }

    struct InitProducerIdResponse {
        throttle_time_ms: i32,
        error_code: ErrorCode,
        producer_id: ProducerId = ProducerId::NONE,
        producer_epoch: ProducerEpoch,
    }
}
