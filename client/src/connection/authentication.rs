//! Carries SASL over a connection, at its start and again before its session ends (KIP-368).

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use semel_protocol::ErrorCode;
use semel_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest, SaslHandshakeResponse};
use tokio::time::{Instant, timeout_at};

use super::Wire;
use crate::error::{ConnectStep, Error, ErrorExt, ErrorKind};
use crate::security::sasl::{Authenticator, Channel};

/// In version 0 the mechanism's messages travel outside Kafka's protocol.
const HANDSHAKE_VERSION: i16 = 1;
/// The first that tells the session's lifetime. The next changes only the encoding.
const AUTHENTICATE_VERSION: i16 = 1;
const NO_RENEWAL: &str = "it would not renew the SASL session";

/// One connection's standing with its broker.
#[derive(Debug)]
pub(super) struct Session {
    authenticator: Arc<Authenticator>,
    /// `None` before the first login, and if the broker sets no limit.
    term: Mutex<Option<Term>>,
}

#[derive(Clone, Copy, Debug)]
struct Term {
    began: Instant,
    lifetime: Duration,
}

impl Session {
    pub fn new(authenticator: Arc<Authenticator>) -> Self {
        Self { authenticator, term: Mutex::default() }
    }

    /// Whether a request that the broker reads at `moment` must wait for a new session.
    ///
    /// A broker hangs up on a request that it reads after the session's end. So requests get half of the session to
    /// leave the queues in, where Java's get a tenth.
    pub fn is_stale_at(&self, moment: Instant) -> bool {
        self.term.lock().is_some_and(|term| moment - term.began >= term.lifetime / 2)
    }

    /// Whether a broker, at half a second for each, might not get through `count` requests in that half.
    pub fn could_end_behind(&self, count: u64) -> bool {
        self.term.lock().is_some_and(|term| count > term.lifetime.as_secs())
    }

    /// Nothing else may be sent meanwhile.
    pub async fn authenticate(&self, wire: &Wire, deadline: Instant) -> Result<(), Error> {
        let patience = deadline - Instant::now();
        let late = |what| Error::new(ErrorKind::Unavailable, format!("{what} within {patience:.1?}"));
        let attempt = async {
            let credentials = timeout_at(deadline, self.authenticator.credentials()).await;
            let credentials = credentials.map_err(|_| late("the token provider gave no token"))??;
            let mut rounds = Rounds { wire, term: None };
            let conversation = async {
                self.choose(wire, credentials.mechanism()).await?;
                credentials.present(&mut rounds).await
            };
            let outcome =
                timeout_at(deadline, conversation).await.map_err(|_| late("authentication did not finish"))?;
            let renewal = self.term.lock().is_some();
            outcome.map_err(|error| match error.kind() {
                // Only a new connection can tell: MSK refuses a renewal whenever a role's session name has changed.
                // The refusal is not made the cause, since a root that is `Denied` halts runners.
                ErrorKind::Denied if renewal => Error::new(ErrorKind::Unavailable, format!("{NO_RENEWAL}: {error}")),
                _ => error,
            })?;
            tracing::debug!(broker = %wire.address, renewal, "authenticated");
            *self.term.lock() = rounds.term;
            Ok(())
        };
        attempt.await.map_err(|error: Error| error.answered().during(ConnectStep::Authentication))
    }

    async fn choose(&self, wire: &Wire, mechanism: &str) -> Result<(), Error> {
        let SaslHandshakeResponse { error_code, mechanisms } = propose(wire, mechanism).await?;
        let explanation = match error_code {
            ErrorCode::UNSUPPORTED_SASL_MECHANISM => {
                format!("{mechanism} is not enabled on this listener, which has {}", mechanisms.join(", "))
            }
            // A broker allows one renewal a second. A new connection will do as well.
            ErrorCode::ILLEGAL_SASL_STATE if self.term.lock().is_some() => {
                return Err(Error::new(ErrorKind::Unavailable, NO_RENEWAL));
            }
            ErrorCode::ILLEGAL_SASL_STATE => "this listener does not use SASL, but the client is set up for it".into(),
            code => return Error::check(code),
        };
        Err(Error::from_code(error_code, Some(&explanation)))
    }
}

/// The error for a client without SASL, if the listener wants it. The connection is of no use afterwards.
pub(super) async fn demand_for_sasl(wire: &Wire) -> Option<Error> {
    let answer = propose(wire, "NONE").await.ok()?;
    (answer.error_code == ErrorCode::UNSUPPORTED_SASL_MECHANISM).then(|| {
        let message = format!("it requires SASL ({}), but the client has no credentials", answer.mechanisms.join(", "));
        Error::new(ErrorKind::Misconfigured, message).during(ConnectStep::Authentication).on(&wire.address)
    })
}

async fn propose(wire: &Wire, mechanism: &str) -> Result<SaslHandshakeResponse, Error> {
    wire.send(&SaslHandshakeRequest { mechanism: mechanism.into() }, HANDSHAKE_VERSION, Duration::ZERO).await
}

struct Rounds<'a> {
    wire: &'a Wire,
    term: Option<Term>,
}

impl Channel for Rounds<'_> {
    async fn exchange(&mut self, message: String) -> Result<String, Error> {
        let (request, sent_at) = (SaslAuthenticateRequest { auth_bytes: message.into() }, Instant::now());
        let response = self.wire.send(&request, AUTHENTICATE_VERSION, Duration::ZERO).await?;
        if response.error_code.is_error() {
            return Err(Error::from_code(response.error_code, response.error_message.as_deref()));
        }
        let lifetime = u64::try_from(response.session_lifetime_ms).ok().filter(|millis| *millis > 0);
        self.term = lifetime.map(|millis| Term { began: sent_at, lifetime: Duration::from_millis(millis) });
        Ok(String::from_utf8_lossy(&response.auth_bytes).into_owned())
    }
}
