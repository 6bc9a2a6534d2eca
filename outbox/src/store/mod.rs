//! The relay's side of the database: one method for each transaction of its protocol.
//!
//! A manifest lists a batch's rows under a random token. The batch's Kafka transaction carries that token as its
//! checkpoint, and rows are deleted only on proof that their token was committed.

mod batch;
mod delayed;
mod floor;
mod manifest;
pub(crate) mod memory;
mod merge;
mod parking;
mod proof;
mod row;
mod sql;
mod tables;
pub(crate) mod tap;

use std::collections::BTreeSet;
use std::time::Duration;

use async_trait::async_trait;
use semel_client::internal::millis;
use semel_client::{Error, ErrorKind};

pub(crate) use self::batch::{Batch, Limits, MOST_ROWS};
use self::delayed::DueEvents;
use self::floor::ScanFloor;
pub use self::manifest::{Checkpoint, Manifest, Token};
pub(crate) use self::proof::{Evidence, Stored};
use self::proof::{Proof, weigh};
pub use self::row::Parking;
use self::row::Place;
pub(crate) use self::row::Row;
pub(crate) use self::sql::{ROW_COLUMNS, SqlStore, read_control};
pub use self::tables::{Control, Tables, Target};

/// Where an outbox is kept.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// The `semel outbox` command that works on this outbox.
    fn command(&self, subcommand: &str) -> String;

    /// Refuses tables that the protocol cannot rely on.
    async fn check(&self) -> Result<(), Error>;

    /// Reads the control row without locking it, and whether there is a due event, or a row with an id from `from` on.
    /// With `i64::MAX`, it looks for neither.
    async fn glance(&self, from: i64) -> Result<(Control, bool), Error>;

    /// Begins a transaction, and locks the control row. A holder that is silent for `patience` loses the lock.
    async fn lock(&self, patience: Duration) -> Result<(Box<dyn Tables>, Control), Error>;
}

/// Why an owner's term ends.
#[derive(Debug)]
pub(crate) enum Interruption {
    /// The control row or the manifests are not as this relay left them.
    Deposed,
    /// No relay may run, for this reason.
    Halted(String),
    /// This relay may not run, since the outbox is published to another cluster.
    OtherCluster {
        expected: String,
        found: String,
    },
    /// These rows must be parked.
    Rejected(Vec<Parking>),
    Failed(Error),
}

impl From<Error> for Interruption {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// One relay's claim on an outbox.
#[derive(Clone, Copy)]
pub(crate) struct Claim<'a> {
    pub store: &'a dyn Store,
    pub owner: Token,
    pub lease: Duration,
}

/// What an owner believes the tables to hold.
#[derive(Debug)]
pub(crate) struct Ledger {
    pub settled: Checkpoint,
    /// At most two: one being published, and the next.
    pub open: Vec<Manifest>,
    /// Whether Kafka has committed the oldest of them.
    pub is_oldest_confirmed: bool,
    pub revision: i64,
    floor: ScanFloor,
    /// How many rows the next scan asks for, going by the size of the latest.
    expected_rows: usize,
    /// The last row that Kafka has rejected, while sound rows before it are left.
    last_rejected: Option<Place>,
    due: DueEvents,
    /// How many rows the last scan passed over, since they wait for a locked event.
    held_rows: usize,
}

/// How a takeover left the tables.
#[derive(Debug)]
pub(crate) struct Reconciled {
    pub ledger: Ledger,
    /// Why a restored database would not have been noticed.
    pub doubt: Option<String>,
    /// What to [store](Claim::retarget) once a checkpoint is committed, if it is not stored yet.
    pub new_target: Option<Target>,
}

impl Target {
    /// A cluster without an id is not known to be another.
    pub(crate) fn check_cluster(&self, found: Option<&str>) -> Result<(), Interruption> {
        match self.cluster_id.as_deref().zip(found) {
            Some((expected, found)) if expected != found => {
                Err(Interruption::OtherCluster { expected: expected.into(), found: found.into() })
            }
            _ => Ok(()),
        }
    }
}

impl Claim<'_> {
    /// Takes the lease if it is free, or held under one of `own`. Returns the relay id if it did.
    pub async fn take_lease(&self, own: &[Token]) -> Result<Option<String>, Interruption> {
        let is_free = |control: &Control| match &control.halt {
            Some(cause) => Err(Interruption::Halted(cause.clone())),
            None => Ok(control.now >= control.lease_until || control.owner.is_some_and(|owner| own.contains(&owner))),
        };
        // Standbys take no lock, so a frozen one holds nobody up.
        if !is_free(&self.store.glance(i64::MAX).await?.0)? {
            return Ok(None);
        }
        self.store.check().await?;
        let (mut tables, control) = self.store.lock(self.lease).await?;
        let is_taken = is_free(&control)?;
        if is_taken {
            tables.write_control(&self.renewed(&control)).await?;
        }
        tables.commit().await?;
        Ok(is_taken.then_some(control.relay_id))
    }

    pub async fn renew_lease(&self) -> Result<(), Interruption> {
        let (mut tables, control) = self.lock_as_owner().await?;
        tables.write_control(&self.renewed(&control)).await?;
        Ok(tables.commit().await?)
    }

    pub async fn release_lease(&self) -> Result<(), Interruption> {
        let (mut tables, control) = self.lock_as_owner().await?;
        tables.write_control(&Control { owner: None, lease_until: 0, ..control }).await?;
        Ok(tables.commit().await?)
    }

    fn renewed(&self, control: &Control) -> Control {
        Control { owner: Some(self.owner), lease_until: control.now + i64::from(millis(self.lease)), ..control.clone() }
    }

    async fn lock_as_owner(&self) -> Result<(Box<dyn Tables>, Control), Interruption> {
        let (tables, control) = self.store.lock(self.lease).await?;
        if control.owner == Some(self.owner) {
            return Ok((tables, control));
        }
        tables.commit().await?;
        Err(Interruption::Deposed)
    }

    /// Closes every open manifest by the word of Kafka's checkpoint, which must have been read after this owner
    /// initialised its producer.
    pub async fn reconcile(&self, evidence: &Evidence) -> Result<Reconciled, Interruption> {
        let (mut tables, mut control) = self.lock_as_owner().await?;
        control.target.check_cluster(evidence.cluster_id.as_deref())?;
        let open = match tables.manifests().await {
            Err(damage) if damage.kind() == ErrorKind::Corrupt => {
                return store_halt(tables, control, damage.to_string()).await;
            }
            open => open?,
        };
        let (published, doubt) = match weigh(evidence, &control, &open) {
            Proof::Published(count) => (&open[..count], None),
            Proof::Unverified(cause) => (&open[..0], Some(cause)),
            Proof::Inconclusive(cause) => return store_halt(tables, control, cause).await,
        };
        for manifest in published {
            tables.delete_rows(&manifest.ids).await?;
            control.settled = manifest.checkpoint;
        }
        tables.remove_manifests(i64::MAX).await?;
        tables.write_control(&control).await?;
        tables.commit().await?;
        let target = Target {
            cluster_id: evidence.cluster_id.clone().or(control.target.cluster_id.clone()),
            group: Some(evidence.group.clone()),
            is_new_mirror: false,
        };
        Ok(Reconciled {
            ledger: Ledger::new(&control),
            doubt,
            new_target: (target != control.target).then_some(target),
        })
    }

    pub async fn retarget(&self, target: &Target) -> Result<(), Interruption> {
        let (mut tables, _) = self.lock_as_owner().await?;
        tables.write_target(target).await?;
        Ok(tables.commit().await?)
    }

    /// Halts every replica, and so never succeeds.
    pub async fn halt(&self, cause: String) -> Result<(), Interruption> {
        let (tables, control) = self.lock_as_owner().await?;
        store_halt(tables, control, cause).await
    }

    /// Sets rows aside, while no manifest is open. Their keys' later rows follow as they are read.
    pub async fn park(&self, rows: &[Parking]) -> Result<(), Interruption> {
        let (mut tables, _) = self.lock_as_owner().await?;
        parking::park(&mut *tables, rows).await?;
        Ok(tables.commit().await?)
    }

    /// Whether [`advance`](Self::advance) may find rows.
    pub async fn has_news(&self, ledger: &Ledger) -> Result<bool, Interruption> {
        let (control, has_rows) = self.store.glance(ledger.floor.start().max(0)).await?;
        let is_revised = control.revision != ledger.revision;
        Ok(has_rows || is_revised || ledger.due.needs_look() || ledger.floor.needs_sweep())
    }

    /// Deletes the batch that Kafka has confirmed, if there is one. Given `limits`, opens a manifest for the next.
    pub async fn advance(&self, ledger: &mut Ledger, mut next: Option<(Token, Limits)>) -> Result<Batch, Interruption> {
        let (mut tables, mut control) = self.lock_as_owner().await?;
        let are_manifests_as_left = match tables.manifests().await {
            // The next takeover halts on it.
            Err(damage) if damage.kind() == ErrorKind::Corrupt => false,
            open => open? == ledger.open,
        };
        if control.settled != ledger.settled || !are_manifests_as_left {
            tables.commit().await?;
            return Err(Interruption::Deposed);
        }
        if std::mem::take(&mut ledger.is_oldest_confirmed) {
            let confirmed = ledger.open.remove(0);
            (ledger.settled, control.settled) = (confirmed.checkpoint, confirmed.checkpoint);
            tables.delete_rows(&confirmed.ids).await?;
            tables.remove_manifests(confirmed.checkpoint.number).await?;
            tables.write_control(&control).await?;
        }
        if std::mem::replace(&mut ledger.revision, control.revision) != control.revision {
            (ledger.floor, ledger.due) = (ScanFloor::new(), DueEvents::new());
            // The operator who released rows has probably created their topic.
            next.iter_mut().for_each(|(_, limits)| limits.unusable_topics.clear());
        }
        let mut batch = Batch::default();
        if let Some((token, limits)) = next {
            batch = batch::select(&mut *tables, ledger, &limits, &mut control).await?;
            if !batch.rows.is_empty() {
                batch.checkpoint = Checkpoint { number: ledger.latest().number + 1, token };
                let ids = BTreeSet::from_iter(batch.rows.iter().map(|row| row.place.id));
                let manifest = Manifest { checkpoint: batch.checkpoint, ids: ids.into_iter().collect() };
                tables.add_manifest(&manifest).await?;
                ledger.open.push(manifest);
            }
        }
        tables.commit().await?;
        Ok(batch)
    }
}

async fn store_halt<T>(mut tables: Box<dyn Tables>, control: Control, cause: String) -> Result<T, Interruption> {
    tables.write_control(&Control { owner: None, lease_until: 0, halt: Some(cause.clone()), ..control }).await?;
    tables.commit().await?;
    Err(Interruption::Halted(cause))
}

impl Ledger {
    fn new(control: &Control) -> Self {
        let (settled, revision, floor) = (control.settled, control.revision, ScanFloor::new());
        Self {
            settled,
            open: Vec::new(),
            is_oldest_confirmed: false,
            revision,
            floor,
            expected_rows: batch::FIRST_SCAN,
            last_rejected: None,
            due: DueEvents::new(),
            held_rows: 0,
        }
    }

    /// Each rejection ends a term. If every term began with a small scan, a block of such rows would take many.
    pub fn note_rejected(&mut self, rows: &[Parking]) {
        self.expected_rows = self.expected_rows.max(rows.len().saturating_mul(batch::SCAN_GROWTH));
        self.last_rejected =
            rows.iter().map(|row| row.place).reduce(|last, place| if last.precedes(place) { place } else { last });
    }

    fn latest(&self) -> Checkpoint {
        self.open.last().map_or(self.settled, |manifest| manifest.checkpoint)
    }
}
