//! Encryption and authentication.

pub(crate) mod sasl;
pub(crate) mod tls;

use std::fmt;
use std::sync::Arc;

use self::sasl::Authenticator;
use self::tls::Encryptor;

/// What a client's connections share, made from its [`Tls`](tls::Tls) and [`Sasl`](sasl::Sasl).
#[derive(Clone, Debug, Default)]
pub(crate) struct Security {
    pub encryptor: Option<Encryptor>,
    pub authenticator: Option<Arc<Authenticator>>,
}

const HIDDEN: &str = "[hidden]";

/// Text that `Debug` does not show.
#[derive(Clone)]
pub(crate) struct Secret(String);

impl Secret {
    fn expose(&self) -> &str {
        &self.0
    }

    /// For the words of a server that may quote what it was sent.
    fn erase_from(&self, text: &str) -> String {
        text.replace(&self.0, HIDDEN)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}
