//! Which brokers run, and which of them coordinates each group and transactional id.

use std::collections::BTreeMap;

use semel_protocol::{BrokerId, ErrorCode};

/// The number of partitions in each of Kafka's two internal topics.
const SLOTS: usize = 50;

#[derive(Debug)]
pub(crate) struct Brokers {
    running: BTreeMap<BrokerId, bool>,
}

impl Brokers {
    pub fn new(count: u16) -> Self {
        Self { running: (1..=count).map(|id| (BrokerId(id.into()), true)).collect() }
    }

    pub fn all(&self) -> Vec<BrokerId> {
        self.running.keys().copied().collect()
    }

    pub fn running(&self) -> Vec<BrokerId> {
        self.running.iter().filter(|(_, running)| **running).map(|(id, _)| *id).collect()
    }

    pub fn exists(&self, broker: BrokerId) -> bool {
        self.running.contains_key(&broker)
    }

    pub fn is_running(&self, broker: BrokerId) -> bool {
        self.running.get(&broker) == Some(&true)
    }

    pub fn set_running(&mut self, broker: BrokerId, running: bool) {
        self.running.insert(broker, running);
    }
}

/// The partition of an internal topic that holds a key. Keys that share a slot move together, as in Kafka.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot(usize);

impl Slot {
    /// Kafka takes Java's hash of the string.
    pub fn of(key: &str) -> Self {
        let hash = key.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
        Self(hash.checked_abs().unwrap_or(0) as usize % SLOTS)
    }

    pub fn partition(self) -> i32 {
        self.0 as i32
    }
}

/// The broker in charge of each slot.
#[derive(Debug)]
pub(crate) struct Coordinators {
    owners: Vec<BrokerId>,
}

impl Coordinators {
    pub fn new(brokers: &Brokers) -> Self {
        Self { owners: brokers.all().into_iter().cycle().take(SLOTS).collect() }
    }

    pub fn of(&self, key: &str) -> BrokerId {
        self.owners[Slot::of(key).0]
    }

    pub fn check(&self, key: &str, asked: BrokerId) -> Result<(), ErrorCode> {
        if self.of(key) == asked { Ok(()) } else { Err(ErrorCode::NOT_COORDINATOR) }
    }

    pub fn assign(&mut self, slot: Slot, owner: BrokerId) {
        self.owners[slot.0] = owner;
    }

    pub fn slots_of(&self, owner: BrokerId) -> Vec<Slot> {
        (0..SLOTS).filter(|slot| self.owners[*slot] == owner).map(Slot).collect()
    }

    /// Spreads the slots of stopped brokers over the running ones.
    pub fn fail_over(&mut self, brokers: &Brokers) {
        let orphans = self.owners.iter_mut().filter(|owner| !brokers.is_running(**owner));
        orphans.zip(brokers.running().into_iter().cycle()).for_each(|(owner, heir)| *owner = heir);
    }
}
