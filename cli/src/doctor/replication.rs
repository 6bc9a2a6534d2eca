//! Whether an acknowledged record survives the loss of a broker.

use semel::Admin;
use semel::admin::{PartitionDescription, TopicDescription};

use super::report::{Check, Report, Status};

const LEADERS: Check = Check {
    name: "leaders",
    severity: Status::Failed,
    healthy: "every partition has one",
    problem: "nobody can read or write these partitions, which have no leader",
    remedy: "start a broker that was in their ISR",
};
const ISR: Check = Check {
    name: "ISR",
    severity: Status::Warning,
    healthy: "every replica is in sync",
    problem: "the ISR of these partitions has shrunk",
    remedy: "start the brokers that have left it, or find what slows them",
};
const REPLICAS: Check = Check {
    name: "replication factor",
    severity: Status::Warning,
    healthy: "every partition has several replicas",
    problem: "acks=all waits for one disk only, since these topics have one replica",
    remedy: "give them 3 with kafka-reassign-partitions.sh, and set default.replication.factor=3",
};
const HOLLOW_MINIMUM: Check = Check {
    name: "min.insync.replicas",
    severity: Status::Warning,
    healthy: "no replicated topic has it at 1",
    problem: "it is 1 on these topics, so once followers fall behind, acks=all waits for the leader only",
    remedy: "set min.insync.replicas=2, with a replication factor of 3",
};
const WRITABLE: Check = Check {
    name: "writes",
    severity: Status::Failed,
    healthy: "no ISR is below min.insync.replicas",
    problem: "acks=all is refused on these partitions, whose ISR is below min.insync.replicas",
    remedy: "bring their replicas back in sync",
};
const UNCLEAN: Check = Check {
    name: "unclean election",
    severity: Status::Warning,
    healthy: "it is off",
    problem: "on these topics, a replica that lacks acknowledged records may become the leader",
    remedy: "set unclean.leader.election.enable=false, on the topics or the brokers",
};

pub async fn check(admin: &Admin, topics: &[TopicDescription], report: &mut Report) {
    let partitions = || topics.iter().flat_map(|topic| &topic.partitions);
    let in_sync = |it: &PartitionDescription| {
        format!("{}: {} of {} in sync", it.id, it.in_sync_replicas.len(), it.replicas.len())
    };
    let is_single = |topic: &TopicDescription| topic.partitions.iter().any(|it| it.replicas.len() == 1);
    let names = |is_named: &dyn Fn(&TopicDescription) -> bool| {
        Vec::from_iter(topics.iter().filter(|topic| is_named(topic)).map(|topic| topic.name.clone()))
    };
    report.judge(&LEADERS, partitions().filter(|it| it.leader.is_none()).map(|it| it.id.to_string()));
    report.judge(&ISR, partitions().filter(|it| it.in_sync_replicas.len() < it.replicas.len()).map(in_sync));
    report.judge(&REPLICAS, names(&is_single));

    let configs = match admin.topic_configs(topics.iter().map(|topic| &topic.name)).await {
        Ok(configs) => configs,
        Err(error) => return report.skip(&[&HOLLOW_MINIMUM, &WRITABLE, &UNCLEAN], error),
    };
    let config = |topic: &str, name| configs.get(topic)?.get(name)?.value.as_deref();
    let minimum = |topic: &str| config(topic, "min.insync.replicas")?.parse::<usize>().ok();
    report.judge(&HOLLOW_MINIMUM, names(&|topic| !is_single(topic) && minimum(&topic.name) == Some(1)));
    // Brokers count a minimum above the number of replicas as that number.
    let is_short = |it: &&PartitionDescription| {
        minimum(it.id.topic()).is_some_and(|minimum| it.in_sync_replicas.len() < minimum.min(it.replicas.len()))
    };
    report.judge(&WRITABLE, partitions().filter(|it| it.leader.is_some()).filter(is_short).map(in_sync));
    report.judge(&UNCLEAN, names(&|topic| config(&topic.name, "unclean.leader.election.enable") == Some("true")));
}
