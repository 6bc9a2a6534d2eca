//! OAUTHBEARER (RFC 7628), with Kafka's extensions (KIP-342).

use std::sync::atomic::Ordering;

use super::Channel;
use super::cache::Issued;
use crate::error::{Error, ErrorExt, ErrorKind};

pub(super) async fn present(issued: &Issued, channel: &mut impl Channel) -> Result<(), Error> {
    let token = &issued.token;
    let extensions = token.extensions.iter().map(|(name, value)| format!("{name}={}\x01", value.expose()));
    let message = format!("n,,\x01auth=Bearer {}\x01{}\x01", token.value.expose(), String::from_iter(extensions));
    let refusal = match channel.exchange(message).await {
        Ok(complaint) if complaint.is_empty() => {
            issued.was_accepted.store(true, Ordering::Relaxed);
            return Ok(());
        }
        Ok(complaint) => {
            // The broker waits for this before it ends the exchange, and then only repeats itself.
            _ = channel.exchange("\x01".into()).await;
            Error::from_code(crate::ErrorCode::SASL_AUTHENTICATION_FAILED, Some(&complaint))
        }
        Err(error) if error.kind() == ErrorKind::Denied => error,
        Err(error) => return Err(error),
    };
    issued.was_refused.store(true, Ordering::Relaxed);
    let refusal = refusal.reworded(|message| token.value.erase_from(message));
    Err(match issued.was_accepted.load(Ordering::Relaxed) {
        // It was revoked, or its signing key retired. Not a cause, since a root that is `Denied` halts runners.
        true => Error::new(ErrorKind::Unavailable, format!("the token is no longer accepted: {refusal}")),
        false => refusal.context("the token was refused"),
    })
}
