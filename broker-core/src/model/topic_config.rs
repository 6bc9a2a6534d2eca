//! A topic's settings.

use semel_protocol::ErrorCode;

use super::Refusal;

/// Settings that Kafka knows and that have no effect here.
const WITHOUT_EFFECT: &[&str] = &[
    "compression.gzip.level",
    "compression.lz4.level",
    "compression.type",
    "compression.zstd.level",
    "delete.retention.ms",
    "file.delete.delay.ms",
    "flush.messages",
    "flush.ms",
    "follower.replication.throttled.replicas",
    "index.interval.bytes",
    "leader.replication.throttled.replicas",
    "local.retention.bytes",
    "local.retention.ms",
    "max.compaction.lag.ms",
    "message.timestamp.after.max.ms",
    "message.timestamp.before.max.ms",
    "min.cleanable.dirty.ratio",
    "min.compaction.lag.ms",
    "preallocate",
    "remote.log.copy.disable",
    "remote.log.delete.on.disable",
    "remote.storage.enable",
    "retention.bytes",
    "retention.ms",
    "segment.bytes",
    "segment.index.bytes",
    "segment.jitter.ms",
    "segment.ms",
    "unclean.leader.election.enable",
];

#[derive(Clone, Debug)]
pub(crate) struct TopicConfig {
    pub max_message_bytes: usize,
    pub compacted: bool,
    pub log_append_time: bool,
    pub min_insync_replicas: usize,
}

impl Default for TopicConfig {
    fn default() -> Self {
        Self { max_message_bytes: 1_048_588, compacted: false, log_append_time: false, min_insync_replicas: 1 }
    }
}

impl TopicConfig {
    pub fn parse<'a>(settings: impl IntoIterator<Item = (&'a str, Option<&'a str>)>) -> Result<Self, Refusal> {
        let mut config = Self::default();
        for (name, value) in settings {
            let refuse = |why: &str| Refusal::new(ErrorCode::INVALID_CONFIG, format!("topic config {name:?} {why}"));
            config.set(name, value.ok_or_else(|| refuse("has no value"))?.trim()).map_err(refuse)?;
        }
        Ok(config)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        match name {
            "max.message.bytes" => self.max_message_bytes = value.parse().map_err(|_| "must be a number of bytes")?,
            "min.insync.replicas" => {
                self.min_insync_replicas = value.parse().ok().filter(|count| *count > 0).ok_or("must be 1 or more")?;
            }
            "cleanup.policy" => {
                let mut policies = value.split_terminator(',').map(str::trim);
                if !policies.clone().all(|policy| matches!(policy, "compact" | "delete")) {
                    return Err("must list only compact and delete");
                }
                self.compacted = policies.any(|policy| policy == "compact");
            }
            "message.timestamp.type" => {
                self.log_append_time = match value {
                    "CreateTime" => false,
                    "LogAppendTime" => true,
                    _ => return Err("must be CreateTime or LogAppendTime"),
                };
            }
            _ if WITHOUT_EFFECT.contains(&name) => {}
            _ => return Err("is unknown"),
        }
        Ok(())
    }
}
