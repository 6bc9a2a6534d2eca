//! How a handler fails.

use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

type Cause = Box<dyn StdError + Send + Sync>;

/// Why a handler did not finish, and whether to try again.
///
/// Any error converts into a [transient](Self::transient) failure, so `?` works in a handler.
///
/// ```
/// # use semel_consumer::{Failure, Message};
/// async fn handle(order: Message) -> Result<(), Failure> {
///     let text = str::from_utf8(order.value().unwrap_or_default()).map_err(Failure::permanent)?;
///     std::fs::write("latest-order.txt", text)?;
///     Ok(())
/// }
/// ```
pub struct Failure {
    pub(super) remedy: Remedy,
    cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Remedy {
    BackOff,
    /// Back off, and come no nearer to a dead letter.
    Excuse,
    Wait(Duration),
    None,
}

impl Failure {
    /// The record is tried again after a pause that grows with each attempt. Only its key waits.
    pub fn transient(cause: impl Into<Cause>) -> Self {
        Self { remedy: Remedy::BackOff, cause: cause.into() }
    }

    /// Like [`transient`](Self::transient), with a pause of the handler's choosing, such as a `Retry-After` header's.
    pub fn retry_after(pause: Duration, cause: impl Into<Cause>) -> Self {
        Self { remedy: Remedy::Wait(pause), cause: cause.into() }
    }

    /// Trying again is useless. The runner halts at this record or, with dead letters on, sets it aside.
    pub fn permanent(cause: impl Into<Cause>) -> Self {
        Self { remedy: Remedy::None, cause: cause.into() }
    }
}

/// A transient failure that says nothing about the record, such as an outage of the runner's own database.
pub fn excuse(failure: impl Into<Failure>) -> Failure {
    Failure { remedy: Remedy::Excuse, ..failure.into() }
}

impl<E: Into<Cause>> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self::transient(cause)
    }
}

/// Shows the cause, followed by its sources.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = self.cause.to_string();
        for source in std::iter::successors(self.cause.source(), |cause| (*cause).source()) {
            // Some errors, such as sqlx's, show their source themselves.
            let source = format!(": {source}");
            if !text.ends_with(&source) {
                text += &source;
            }
        }
        f.write_str(&text)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failure").field("remedy", &self.remedy).field("cause", &self.cause).finish()
    }
}
