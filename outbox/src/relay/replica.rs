//! Standing by, taking the lease, and what to do when a term ends.

use std::time::Duration;

use semel_client::internal::{Backoff, Cluster, ErrorExt, cluster};
use semel_client::{Error, ErrorKind};
use semel_consumer::internal::shell_word;
use semel_transactions::internal::Pacing;
use tokio::time::{Instant, sleep, timeout};

use super::checkpoints::ensure_checkpoint_topic;
use super::health::{Health, Role};
use super::vetting::TopicVetting;
use super::{Relay, term};
use crate::error::is_final;
use crate::store::{Claim, Interruption, Parking, Store, Token};

/// Handing the lease over only saves the others a wait, so it must not hold up a shutdown for long.
const STEP_DOWN_TIMEOUT: Duration = Duration::from_secs(3);
/// The least time that one database transaction is given.
const DATABASE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Replica<'a> {
    relay: &'a Relay,
    cluster: &'a Cluster,
    health: &'a Health,
    backoff: Backoff,
    /// The tokens under which the lease may be this replica's: the latest that was stored, and any attempt since.
    tokens: Vec<Token>,
    /// Rows that Kafka rejected, for the next term to park.
    culprits: Vec<Parking>,
    topics: TopicVetting,
    pacing: Pacing,
}

impl<'a> Replica<'a> {
    pub fn new(relay: &'a Relay, health: &'a Health) -> Self {
        let cluster = cluster(&relay.client);
        Self {
            relay,
            cluster,
            health,
            backoff: cluster.backoff(),
            tokens: Vec::new(),
            culprits: Vec::new(),
            topics: TopicVetting::default(),
            pacing: Pacing::new(relay.settings.transaction_timeout, Instant::now()),
        }
    }

    /// Returns `Ok` once the relay is stopping.
    pub async fn serve(&mut self) -> Result<(), Error> {
        let mut is_checked = false;
        while !self.relay.handle.with(|state| state.is_stopping) {
            match self.try_for_a_term(&mut is_checked).await {
                Ok(()) => {}
                Err(Interruption::Deposed) => tracing::warn!("another replica has taken the outbox over"),
                Err(Interruption::Rejected(culprits)) => self.culprits = culprits,
                Err(Interruption::Halted(cause)) => return Err(halted(&*self.relay.store, &cause)),
                Err(Interruption::OtherCluster { expected, found }) => {
                    return Err(on_other_cluster(&*self.relay.store, &expected, &found));
                }
                Err(Interruption::Failed(error)) if is_final(&error) => {
                    // Not `Aborted`, which would tell the caller to carry on.
                    let kind = error.root_kind();
                    return Err(if error.kind() == kind {
                        error
                    } else {
                        error.becomes(kind, "the relay cannot go on")
                    });
                }
                Err(Interruption::Failed(error)) => {
                    tracing::warn!(%error, "the relay starts again from its lease");
                    if self.health.role() == Role::Active {
                        self.backoff.reset();
                    }
                    self.health.note_failure(error);
                    // The trouble may be this replica's alone.
                    self.step_down().await;
                    sleep(self.backoff.next_pause()).await;
                }
            }
        }
        Ok(())
    }

    async fn try_for_a_term(&mut self, is_checked: &mut bool) -> Result<(), Interruption> {
        let Relay { store, settings, client, .. } = self.relay;
        let health = self.health;
        // A standby checks too, so that it does not first fail when it is needed.
        if !*is_checked {
            in_time(health, settings.lease, async { Ok(store.check().await?) }).await?;
            let topic = settings.checkpoint_topic();
            let cluster_id =
                health.on_kafka("find its topic", || None, ensure_checkpoint_topic(client, &topic)).await?;
            let (control, _) = in_time(health, settings.lease, async { Ok(store.glance(i64::MAX).await?) }).await?;
            control.target.check_cluster(cluster_id.as_deref())?;
            *is_checked = true;
        }
        let claim = Claim { store: &**store, owner: random_token(self.cluster), lease: settings.lease };
        self.tokens.truncate(1);
        self.tokens.push(claim.owner);
        let Some(relay_id) = in_time(health, settings.lease, claim.take_lease(&self.tokens)).await? else {
            // Another owner may publish or park them meanwhile.
            (self.tokens, self.culprits) = Default::default();
            health.note_standby();
            sleep((settings.lease / 40).clamp(Duration::from_millis(20), Duration::from_secs(1))).await;
            return Ok(());
        };
        self.tokens = vec![claim.owner];
        *is_checked = false;
        tracing::info!(relay_id, "took the outbox's lease");
        let culprits = std::mem::take(&mut self.culprits);
        // Renewed from the start, or takeovers that are slower than the lease would depose each other for ever.
        tokio::select! {
            biased;
            deposed = keep_lease(health, claim) => Err(deposed),
            ended = term::run(self.relay, health, claim, &relay_id, culprits, &mut self.topics, &mut self.pacing) => ended,
        }
    }

    pub async fn step_down(&mut self) {
        let Relay { store, settings, .. } = self.relay;
        for owner in self.tokens.iter().copied() {
            let claim = Claim { store: &**store, owner, lease: settings.lease };
            if let Ok(Err(Interruption::Failed(error))) = timeout(STEP_DOWN_TIMEOUT, claim.release_lease()).await {
                tracing::debug!(%error, "the lease is left to run out");
            }
        }
    }
}

/// Ends only when the lease is known to be lost. Safety rests on fencing, so a lease that lapses unnoticed does no harm.
async fn keep_lease(health: &Health, claim: Claim<'_>) -> Interruption {
    loop {
        sleep(claim.lease / 4).await;
        match in_time(health, claim.lease, claim.renew_lease()).await {
            Ok(()) => {}
            Err(Interruption::Failed(error)) => {
                tracing::warn!(%error, "could not renew the lease");
                health.note_database_failure(error);
            }
            Err(lost) => return lost,
        }
    }
}

/// It is never negative.
pub(super) fn random_token(cluster: &Cluster) -> Token {
    Token((cluster.environment().random() >> 1).cast_signed())
}

/// A connection to a database that has vanished can stay silent for hours.
pub(super) async fn in_time<T>(
    health: &Health,
    lease: Duration,
    work: impl Future<Output = Result<T, Interruption>>,
) -> Result<T, Interruption> {
    let patience = DATABASE_TIMEOUT.max(2 * lease);
    let silent =
        |_| Error::new(ErrorKind::Unavailable, format!("the database did not finish a transaction in {patience:?}"));
    health.on_database(async { timeout(patience, work).await.map_err(silent)? }).await
}

fn halted(store: &dyn Store, cause: &str) -> Error {
    let message = format!(
        "the outbox is halted: {cause}; to publish every row that is in the outbox, even if that repeats some, run \
         `{} --execute`",
        store.command("end-halt"),
    );
    Error::new(ErrorKind::Halted, message)
}

/// This halt is not stored, so that one replica with a wrong address does not stop the others.
fn on_other_cluster(store: &dyn Store, expected: &str, found: &str) -> Error {
    let message = format!(
        "the outbox is published to the cluster {expected:?}, and this relay has reached {found:?}; correct its \
         bootstrap addresses or, if that is a mirror to publish to from now on, run `{} --cluster-id {} --execute`",
        store.command("accept-mirror"),
        shell_word(found),
    );
    Error::new(ErrorKind::Halted, message)
}
