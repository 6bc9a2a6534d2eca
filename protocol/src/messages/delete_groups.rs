//! Deletes empty groups with their offsets.

use super::prelude::*;

messages! {
    struct DeleteGroupsRequest {
        groups_names: Vec<String>,
    }

    struct DeleteGroupsResponse {
        throttle_time_ms: i32,
        results: Vec<DeletableGroupResult>,
    }

    struct DeletableGroupResult {
        group_id: String,
        error_code: ErrorCode,
        error_message: Option<String> [3..],
    }
}
