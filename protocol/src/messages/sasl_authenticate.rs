//! Carries one round of a SASL mechanism. A request holds credentials, so it must never be logged.

use super::prelude::*;

messages! {
    struct SaslAuthenticateRequest {
        auth_bytes: Bytes,
    }

    struct SaslAuthenticateResponse {
        error_code: ErrorCode,
        error_message: Option<String> = Some(String::new()),
        auth_bytes: Bytes,
        session_lifetime_ms: i64 [1..],
    }
}
