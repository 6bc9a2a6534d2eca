//! The statements that a store must offer. They hold no logic.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use async_trait::async_trait;
use semel_client::Error;

use super::floor::Writers;
use super::manifest::{Checkpoint, IdRanges, Manifest, Token};
use super::row::{Lane, Parking, Place, StoredRow};

/// The outbox's one row of state.
#[derive(Clone, Debug, Default)]
pub struct Control {
    /// After a prefix, it names the relay's transactional id and group.
    pub relay_id: String,
    /// Who took the lease last.
    pub owner: Option<Token>,
    /// On the database's clock, in milliseconds.
    pub lease_until: i64,
    /// The latest batch whose rows were deleted.
    pub settled: Checkpoint,
    /// Rises when an operator puts rows back, possibly below the scan floor.
    pub revision: i64,
    /// How far the ids of moved events have come.
    pub moved_events: i64,
    /// Why no relay may run.
    pub halt: Option<String>,
    /// Where the rows go.
    pub target: Target,
    /// The database's clock when this was read. It is not stored.
    pub now: i64,
    /// Whether any row is parked. It is not stored.
    pub has_parked: bool,
}

/// Where an outbox's checkpoint was last committed. Relays of schema version 1 leave it as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    /// A relay on another cluster halts.
    pub cluster_id: Option<String>,
    /// Under another name, no checkpoint is to be expected.
    pub group: Option<String>,
    /// An operator has accepted the cluster as a mirror, and no relay has committed a checkpoint there yet.
    pub is_new_mirror: bool,
}

/// Which rows to read: the lowest visible ids, in order, in one statement.
#[derive(Debug)]
pub struct Scan<'a> {
    /// The ids to consider.
    pub ids: RangeInclusive<i64>,
    /// Ids to leave out.
    pub except: &'a [RangeInclusive<i64>],
    /// The most rows.
    pub limit: usize,
    /// Rows that are larger need not be read in full.
    pub max_record_size: usize,
}

/// A delayed event whose time has come.
#[derive(Clone, Debug)]
pub struct DueEvent {
    /// Its id among the delayed events.
    pub id: i64,
    /// Its `event_id`.
    pub event_id: String,
    /// `None` for a null key.
    pub lane: Option<Lane>,
    /// When it fell due.
    pub time: i64,
    /// The bytes of its key, value and headers.
    pub size: usize,
}

/// Takes the rows of a scan.
pub type ShowRow<'a> = &'a mut (dyn FnMut(&StoredRow<'_>) + Send);

/// One open transaction, which has locked the control row. Dropping it rolls back.
#[async_trait]
pub trait Tables: Send {
    /// Stores the owner, the lease, the settled batch, the count of moved events and the halt.
    async fn write_control(&mut self, control: &Control) -> Result<(), Error>;

    /// Stores where the rows go.
    async fn write_target(&mut self, target: &Target) -> Result<(), Error>;

    /// The open manifests, oldest first.
    async fn manifests(&mut self) -> Result<Vec<Manifest>, Error>;

    /// Opens a manifest.
    async fn add_manifest(&mut self, manifest: &Manifest) -> Result<(), Error>;

    /// Removes the manifests up to and including this number, and leaves their rows.
    async fn remove_manifests(&mut self, through: i64) -> Result<(), Error>;

    /// Who else is writing to the outbox, if that can be known.
    async fn writers(&mut self) -> Result<Option<Writers>, Error>;

    /// Shows each row to `each`.
    async fn scan(&mut self, scan: Scan<'_>, each: ShowRow<'_>) -> Result<(), Error>;

    /// Deletes rows of the outbox.
    async fn delete_rows(&mut self, ids: &IdRanges) -> Result<(), Error>;

    /// The first `limit` delayed events that are due both now and by `horizon`, in order.
    async fn due_events(&mut self, horizon: i64, limit: usize) -> Result<Vec<DueEvent>, Error>;

    /// Locks those of `events` that no other transaction has locked. Returns their ids, and the times that they have now.
    async fn lock_events(&mut self, events: &[DueEvent]) -> Result<BTreeSet<(i64, i64)>, Error>;

    /// Moves locked events to the outbox, where they get the ids from `first_id` on, in order.
    async fn move_events(&mut self, ids: &IdRanges, first_id: i64) -> Result<(), Error>;

    /// The places and sizes of the first `limit` rows with a negative id from `from` on, by time and then by id.
    async fn moved_events(&mut self, from: i64, limit: usize) -> Result<Vec<(Place, usize)>, Error>;

    /// The parked row with the lowest id from `from` on, in each of these lanes that has any.
    async fn first_parked(&mut self, lanes: &[Lane], from: i64) -> Result<Vec<(Lane, Place)>, Error>;

    /// Copies rows of the outbox to the parked ones.
    async fn copy_to_parked(&mut self, rows: &[Parking]) -> Result<(), Error>;

    /// Commits.
    async fn commit(self: Box<Self>) -> Result<(), Error>;
}
