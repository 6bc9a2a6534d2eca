//! Chooses a SASL mechanism.

use super::prelude::*;

messages! {
    struct SaslHandshakeRequest {
        mechanism: String,
    }

    struct SaslHandshakeResponse {
        error_code: ErrorCode,
        mechanisms: Vec<String>,
    }
}
