//! DeleteGroups, v0 to v3.
//!
//! The coordinator deletes a group without members, and its offsets with it.

use semel_protocol::ErrorCode;
use semel_protocol::messages::*;

use super::{Call, Handler, Outcome, code_of};
use crate::GroupState;
use crate::model::Model;

impl Handler for DeleteGroupsRequest {
    fn serve(self, call: &Call, model: &mut Model) -> Outcome<DeleteGroupsResponse> {
        let answer = |group_id: String| {
            let error_code = code_of(&call.attempt(|| delete(&group_id, call, model)));
            DeletableGroupResult { group_id, error_code, error_message: None }
        };
        let results = self.groups_names.into_iter().map(answer).collect();
        Outcome::Reply(DeleteGroupsResponse { throttle_time_ms: call.throttle_ms, results })
    }
}

fn delete(id: &str, call: &Call, model: &mut Model) -> Result<(), ErrorCode> {
    model.group_coordinators.check(id, call.broker)?;
    if model.groups.get(id).ok_or(ErrorCode::GROUP_ID_NOT_FOUND)?.state() != GroupState::Empty {
        return Err(ErrorCode::NON_EMPTY_GROUP);
    }
    model.remove_group(id);
    Ok(())
}
