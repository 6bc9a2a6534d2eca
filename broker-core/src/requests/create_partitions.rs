//! CreatePartitions, v0 to v3.
//!
//! Any broker accepts it. The count is the new total, and the new partitions have as many replicas as the others.

use semel_protocol::messages::*;

use super::{Call, Handler, Outcome, Repeats, Target};
use crate::model::topics::Topics;
use crate::model::{Model, Refusal};

impl Handler for CreatePartitionsRequest {
    fn targets(&self, _: &Call, _: &Topics) -> Vec<Target> {
        self.topics.iter().map(|topic| Target::topic(&topic.name)).collect()
    }

    fn serve(mut self, call: &Call, model: &mut Model) -> Outcome<CreatePartitionsResponse> {
        let repeats = Repeats::take_from(&mut self.topics, |topic| topic.name.clone());
        let answer = |CreatePartitionsTopic { name, count, assignments }| {
            let chosen = assignments.map(|all| all.into_iter().map(|each| each.broker_ids).collect());
            let grown = call.attempt_on(&name, None, || {
                repeats.check(&name)?;
                let placement = model.topics.plan_growth(&name, count, chosen, &model.brokers)?;
                if !self.validate_only {
                    model.topics.grow(&name, &placement, &model.brokers);
                }
                Ok(())
            });
            let (error_code, error_message) = Refusal::report(&grown);
            CreatePartitionsTopicResult { name, error_code, error_message }
        };
        let results = self.topics.into_iter().map(answer).collect();
        Outcome::Reply(CreatePartitionsResponse { throttle_time_ms: call.throttle_ms, results })
    }
}
