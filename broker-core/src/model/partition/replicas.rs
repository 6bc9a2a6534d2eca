//! The brokers that hold a partition, and which of them leads.

use semel_protocol::{BrokerId, Offset};

#[derive(Debug)]
struct Replica {
    broker: BrokerId,
    in_sync: bool,
    /// The log's end when the broker last stopped. It recalls one batch per producer from below there.
    restarted_at: Offset,
}

/// Followers copy instantly, so every running replica is in sync and all share one log.
#[derive(Debug)]
pub(crate) struct Replicas {
    replicas: Vec<Replica>,
    leader: Option<BrokerId>,
}

impl Replicas {
    pub fn new(brokers: &[BrokerId], is_running: impl Fn(BrokerId) -> bool) -> Self {
        let replica = |&broker| Replica { broker, in_sync: is_running(broker), restarted_at: Offset(0) };
        let mut replicas = Self { replicas: brokers.iter().map(replica).collect(), leader: None };
        replicas.elect();
        replicas
    }

    pub fn leader(&self) -> Option<BrokerId> {
        self.leader
    }

    pub fn contains(&self, broker: BrokerId) -> bool {
        self.replicas.iter().any(|replica| replica.broker == broker)
    }

    pub fn all(&self) -> Vec<BrokerId> {
        self.select(|_| true)
    }

    pub fn in_sync(&self) -> Vec<BrokerId> {
        self.select(|replica| replica.in_sync)
    }

    pub fn offline(&self) -> Vec<BrokerId> {
        self.select(|replica| !replica.in_sync)
    }

    pub(super) fn leader_restarted_at(&self) -> Offset {
        let leader = self.replicas.iter().find(|replica| Some(replica.broker) == self.leader);
        leader.map_or(Offset(0), |replica| replica.restarted_at)
    }

    /// A broker without a replica takes over the present leader's.
    pub(super) fn lead(&mut self, broker: BrokerId) {
        if !self.contains(broker) {
            let given_up = self.replicas.iter().position(|replica| Some(replica.broker) == self.leader).unwrap_or(0);
            self.replicas[given_up] = Replica { broker, in_sync: true, restarted_at: Offset(0) };
        }
        self.leader = Some(broker);
    }

    pub(super) fn lose_memory(&mut self, broker: BrokerId, log_end: Offset) {
        if let Some(replica) = self.find(broker) {
            replica.restarted_at = log_end;
        }
    }

    pub(super) fn set_running(&mut self, broker: BrokerId, running: bool) {
        if let Some(replica) = self.find(broker) {
            replica.in_sync = running;
        }
        if self.leader.is_none_or(|leader| leader == broker && !running) {
            self.elect();
        }
    }

    fn elect(&mut self) {
        self.leader = self.in_sync().first().copied();
    }

    fn find(&mut self, broker: BrokerId) -> Option<&mut Replica> {
        self.replicas.iter_mut().find(|replica| replica.broker == broker)
    }

    fn select(&self, wanted: impl Fn(&Replica) -> bool) -> Vec<BrokerId> {
        self.replicas.iter().filter(|replica| wanted(replica)).map(|replica| replica.broker).collect()
    }
}
