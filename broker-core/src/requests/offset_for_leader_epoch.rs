//! OffsetForLeaderEpoch, v2 to v4.
//!
//! The leader gives the latest epoch up to the one asked about, and where it ended. The current epoch ends at the log's
//! end. One that has not begun gets -1 for both.

use semel_protocol::messages::*;
use semel_protocol::{LeaderEpoch, Offset};

use super::{Call, Handler, Outcome, Target, code_of};
use crate::model::Model;
use crate::model::topics::Topics;

impl Handler for OffsetForLeaderEpochRequest {
    fn targets(&self, _: &Call, _: &Topics) -> Vec<Target> {
        let of_topic = |topic: &OffsetForLeaderTopic| {
            Target::partitions(&topic.topic, topic.partitions.iter().map(|asked| asked.partition))
        };
        self.topics.iter().flat_map(of_topic).collect()
    }

    fn serve(self, call: &Call, model: &mut Model) -> Outcome<OffsetForLeaderEpochResponse> {
        let answer_topic = |topic: OffsetForLeaderTopic| OffsetForLeaderTopicResult {
            partitions: topic.partitions.iter().map(|asked| answer(&topic.topic, asked, call, model)).collect(),
            topic: topic.topic,
        };
        let topics = self.topics.into_iter().map(answer_topic).collect();
        Outcome::Reply(OffsetForLeaderEpochResponse { throttle_time_ms: call.throttle_ms, topics })
    }
}

fn answer(topic: &str, asked: &OffsetForLeaderPartition, call: &Call, model: &Model) -> EpochEndOffset {
    let result = call.attempt_on(topic, Some(asked.partition), || {
        let partition = model.topics.partition(topic, asked.partition)?;
        partition.check_leader(call.broker, asked.current_leader_epoch)?;
        Ok(partition.epochs.end_of(asked.leader_epoch, partition.log.end()))
    });
    let (leader_epoch, end_offset) = result.ok().flatten().unwrap_or((LeaderEpoch::NONE, Offset::NONE));
    EpochEndOffset { error_code: code_of(&result), partition: asked.partition, leader_epoch, end_offset }
}
