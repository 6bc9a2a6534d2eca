//! AddOffsetsToTxn, v0 to v4.
//!
//! Registers a group's offsets with the transaction, which it starts if need be. The group need not exist.

use semel_protocol::messages::*;

use super::{Call, Handler, Outcome, code_of};
use crate::model::transaction::Participant;
use crate::model::{Model, Producer};

impl Handler for AddOffsetsToTxnRequest {
    fn serve(self, call: &Call, model: &mut Model) -> Outcome<AddOffsetsToTxnResponse> {
        let id = &self.transactional_id;
        let producer = Producer { id: self.producer_id, epoch: self.producer_epoch };
        let group = vec![Participant::Group(self.group_id)];
        let result = call.attempt(|| {
            model.check_transaction_request(id, call.broker)?;
            model.update_transaction(id, |transaction, _, now| transaction.register(producer, group, now))
        });
        let error_code = call.fencing_code(2, code_of(&result));
        Outcome::Reply(AddOffsetsToTxnResponse { throttle_time_ms: call.throttle_ms, error_code })
    }
}
