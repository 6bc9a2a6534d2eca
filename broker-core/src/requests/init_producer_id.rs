//! InitProducerId, v0 to v5.
//!
//! Without a transactional id, any broker gives a fresh producer id. With one, the coordinator bumps the epoch, or
//! rotates the id when the epochs run out. An open transaction is aborted first, before the epoch is checked, and the
//! answer is CONCURRENT_TRANSACTIONS until its markers are written. From v3 a producer states its id and epoch, and
//! repeating that bump gives the same answer.

use std::time::Duration;

use semel_protocol::messages::*;
use semel_protocol::{ErrorCode, ProducerEpoch, ProducerId};

use super::{Call, Handler, Outcome, code_of};
use crate::model::{Model, Producer};
use crate::time::millis;

/// Kafka's `transaction.max.timeout.ms`.
const MAX_TIMEOUT: Duration = Duration::from_secs(15 * 60);

impl Handler for InitProducerIdRequest {
    fn serve(self, call: &Call, model: &mut Model) -> Outcome<InitProducerIdResponse> {
        let result = call.attempt(|| init(&self, call, model));
        let producer = result.unwrap_or(Producer::NONE);
        Outcome::Reply(InitProducerIdResponse {
            throttle_time_ms: call.throttle_ms,
            error_code: call.fencing_code(4, code_of(&result)),
            producer_id: producer.id,
            producer_epoch: producer.epoch,
        })
    }
}

fn init(request: &InitProducerIdRequest, call: &Call, model: &mut Model) -> Result<Producer, ErrorCode> {
    let claimed = match (request.producer_id, request.producer_epoch) {
        (ProducerId::NONE, ProducerEpoch::NONE) => None,
        (ProducerId::NONE, _) | (_, ProducerEpoch::NONE) => return Err(ErrorCode::INVALID_REQUEST),
        (id, epoch) => Some(Producer { id, epoch }),
    };
    let id = match request.transactional_id.as_deref() {
        None => return Ok(Producer { id: model.producer_ids.next(), epoch: model.first_idempotent_epoch }),
        Some("") => return Err(ErrorCode::INVALID_REQUEST),
        Some(id) => id,
    };
    let timeout = millis(request.transaction_timeout_ms);
    if timeout.is_zero() || timeout > MAX_TIMEOUT {
        return Err(ErrorCode::INVALID_TRANSACTION_TIMEOUT);
    }
    model.transaction_coordinators.check(id, call.broker)?;
    model.ensure_transaction(id);
    let level = model.settings.transaction_version;
    model.update_transaction(id, |transaction, ids, now| transaction.init(claimed, timeout, level, ids, now))
}
