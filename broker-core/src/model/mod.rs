//! Everything that the brokers know, and the rules by which it changes. Nothing here knows of connections.

mod brokers;
pub(crate) mod fetch_sessions;
pub(crate) mod group;
mod offsets;
pub(crate) mod partition;
pub(crate) mod topic_config;
pub(crate) mod topics;
pub(crate) mod transaction;
mod values;

use std::collections::BTreeMap;

use semel_protocol::{BrokerId, ErrorCode, ProducerEpoch, TopicId};

pub(crate) use self::brokers::{Brokers, Coordinators, Slot};
use self::fetch_sessions::FetchSessions;
use self::group::{Answer, Group};
pub(crate) use self::offsets::{Commit, Offsets};
pub(crate) use self::topic_config::TopicConfig;
use self::topics::Topics;
use self::transaction::{MarkerDelays, Transaction};
pub(crate) use self::values::{CallId, Decision, Marker, Producer, ProducerIds, Refusal, TopicPartition};
use crate::settings::Settings;
use crate::time::{Time, Timers};

pub(crate) const CLUSTER_ID: &str = "c2VtZWwtYnJva2VyLWNvcg";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Transaction(String),
    Group(String),
    /// A request that waits. It sorts last, so that it sees what else fell due in the same instant.
    Call(CallId),
}

#[derive(Debug)]
pub(crate) struct Model {
    pub settings: Settings,
    pub now: Time,
    pub timers: Timers<Timer>,
    pub brokers: Brokers,
    pub topics: Topics,
    /// Set by whatever may end a waiting fetch, and cleared by whoever looks at them again.
    pub logs_changed: bool,
    pub fetch_sessions: FetchSessions,

    pub group_coordinators: Coordinators,
    pub groups: BTreeMap<String, Group>,
    pub offsets: BTreeMap<String, Offsets>,
    /// Answers that the requests in question have yet to collect.
    pub group_answers: BTreeMap<CallId, Answer>,

    pub transaction_coordinators: Coordinators,
    pub transactions: BTreeMap<String, Transaction>,
    pub marker_delays: MarkerDelays,
    pub producer_ids: ProducerIds,
    /// The epoch that a producer without a transactional id starts at.
    pub first_idempotent_epoch: ProducerEpoch,
}

impl Model {
    pub fn new(settings: Settings, now: Time) -> Self {
        let brokers = Brokers::new(settings.brokers);
        Self {
            settings,
            now,
            timers: Timers::default(),
            topics: Topics::default(),
            logs_changed: false,
            fetch_sessions: FetchSessions::new(),
            group_coordinators: Coordinators::new(&brokers),
            groups: BTreeMap::new(),
            offsets: BTreeMap::new(),
            group_answers: BTreeMap::new(),
            transaction_coordinators: Coordinators::new(&brokers),
            transactions: BTreeMap::new(),
            marker_delays: MarkerDelays::default(),
            producer_ids: ProducerIds::default(),
            first_idempotent_epoch: ProducerEpoch(0),
            brokers,
        }
    }

    /// Acts on a timer, unless it belongs to a request, which it then names.
    pub fn handle_timer(&mut self, timer: Timer) -> Option<CallId> {
        match timer {
            Timer::Transaction(id) => self.handle_transaction_timer(&id),
            // No session runs out while there is no coordinator.
            Timer::Group(id) if !self.brokers.is_running(self.group_coordinators.of(&id)) => {}
            Timer::Group(id) => _ = self.update_group(&id, |_, _, _| ()),
            Timer::Call(call) => return Some(call),
        }
        None
    }

    /// Creates a topic with the default placement.
    pub fn create_topic(&mut self, name: &str, partitions: i32, config: TopicConfig) -> Result<(), Refusal> {
        self.topics.check_new_name(name)?;
        let placement = topics::spread(partitions, self.settings.replication_factor, &self.brokers)?;
        self.topics.insert(name, &placement, config, &self.brokers);
        Ok(())
    }

    pub fn delete_topic(&mut self, name: &str) -> Result<TopicId, ErrorCode> {
        let id = self.topics.remove(name)?;
        self.offsets.values_mut().for_each(|offsets| offsets.remove_topic(name));
        self.logs_changed = true;
        self.revisit_transactions();
        Ok(id)
    }

    /// Stops or starts a broker. What it led passes to others, and does not return by itself.
    pub fn set_broker_running(&mut self, broker: BrokerId, running: bool) {
        if self.brokers.is_running(broker) == running {
            return;
        }
        self.brokers.set_running(broker, running);
        self.fetch_sessions.evict_from(broker);
        self.topics.all_partitions_mut().for_each(|partition| partition.handle_broker_running(broker, running));
        self.logs_changed = true;
        // A stopping broker's slots are reloaded by their heirs, and a starting broker loads those that it inherits.
        self.reload_slots_of(broker);
        self.group_coordinators.fail_over(&self.brokers);
        self.transaction_coordinators.fail_over(&self.brokers);
        self.reload_slots_of(broker);
        self.revisit_transactions();
    }

    /// Restarts a running broker so quickly that it keeps its roles.
    pub fn restart_broker(&mut self, broker: BrokerId) {
        self.fetch_sessions.evict_from(broker);
        self.topics.all_partitions_mut().for_each(|partition| partition.handle_broker_restart(broker));
        self.logs_changed = true;
        self.reload_slots_of(broker);
    }

    pub fn move_group_coordinator(&mut self, group: &str, to: BrokerId) {
        self.group_coordinators.assign(Slot::of(group), to);
        self.reload_groups(&[Slot::of(group)]);
    }

    pub fn move_transaction_coordinator(&mut self, transactional_id: &str, to: BrokerId) {
        self.transaction_coordinators.assign(Slot::of(transactional_id), to);
        self.reload_transactions(&[Slot::of(transactional_id)]);
    }

    fn reload_slots_of(&mut self, broker: BrokerId) {
        self.reload_groups(&self.group_coordinators.slots_of(broker));
        self.reload_transactions(&self.transaction_coordinators.slots_of(broker));
    }

    fn reload_groups(&mut self, slots: &[Slot]) {
        for id in self.groups.keys().filter(|id| slots.contains(&Slot::of(id))).cloned().collect::<Vec<_>>() {
            self.update_group(&id, |group, _, now| group.reload(now));
        }
    }

    fn reload_transactions(&mut self, slots: &[Slot]) {
        let moved = self.transactions.iter_mut().filter(|(id, _)| slots.contains(&Slot::of(id)));
        moved.for_each(|(_, transaction)| transaction.reload());
    }
}
