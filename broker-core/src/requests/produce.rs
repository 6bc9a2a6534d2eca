//! Produce, v3 to v13.
//!
//! Each partition takes one valid batch, or recognises it as a duplicate. The first write of a transaction to a
//! partition is verified with the coordinator, or from v12 registered with it. While the previous transaction's markers
//! are pending, that is NOT_ENOUGH_REPLICAS; from v12 the broker retries for 100 ms before CONCURRENT_TRANSACTIONS.
//! With acks=0 there is no response, and any error closes the connection. From v10 a broker that does not lead names
//! the one that does. From v13 topics go by id.

use std::time::Duration;

use semel_protocol::codec::Compression;
use semel_protocol::messages::*;
use semel_protocol::{ErrorCode, LeaderEpoch, Offset};

use super::{Call, Handler, Outcome, Target, Wake};
use crate::TransactionVersion;
use crate::model::partition::{Appended, ValidBatch};
use crate::model::topics::Topics;
use crate::model::transaction::{Admission, Participant};
use crate::model::{Model, Refusal, TopicPartition};

const REGISTRATION_BACKOFF: Duration = Duration::from_millis(20);
const REGISTRATION_RETRIES: u8 = 5;

impl Handler for ProduceRequest {
    fn targets(&self, call: &Call, topics: &Topics) -> Vec<Target> {
        let of_topic = |topic: &TopicProduceData| {
            let name = name_of(topic, call, topics).unwrap_or_default();
            Target::partitions(&name, topic.partition_data.iter().map(|data| data.index))
        };
        self.topic_data.iter().flat_map(of_topic).collect()
    }

    fn serve(self, call: &Call, model: &mut Model) -> Outcome<ProduceResponse> {
        let answer_topic = |topic: &TopicProduceData| TopicProduceResponse {
            name: topic.name.clone(),
            topic_id: topic.topic_id,
            partition_responses: topic
                .partition_data
                .iter()
                .map(|data| answer(&self, topic, data, call, model))
                .collect(),
        };
        let responses = self.topic_data.iter().map(answer_topic).collect();
        conclude(self, responses, REGISTRATION_RETRIES, call, model)
    }
}

fn name_of(topic: &TopicProduceData, call: &Call, topics: &Topics) -> Result<String, ErrorCode> {
    topics.resolve(call.version >= 13, &topic.name, topic.topic_id)
}

fn conclude(
    request: ProduceRequest,
    mut responses: Vec<TopicProduceResponse>,
    retries: u8,
    call: &Call,
    model: &Model,
) -> Outcome<ProduceResponse> {
    let partitions = || responses.iter().flat_map(|topic| &topic.partition_responses);
    if retries > 0 && call.injections.is_empty() && partitions().any(awaits_markers) {
        return Outcome::wait(Wake::At(model.now.after(REGISTRATION_BACKOFF)), move |call, model| {
            retry(&request, &mut responses, call, model);
            conclude(request, responses, retries - 1, call, model)
        });
    }
    if request.acks == 0 {
        let succeeded = partitions().all(|partition| partition.error_code == ErrorCode::NONE);
        return if succeeded { Outcome::Silence } else { Outcome::Disconnect };
    }
    let node_endpoints = call.endpoints_of(partitions().map(|partition| partition.current_leader.leader_id));
    Outcome::Reply(ProduceResponse { responses, throttle_time_ms: call.throttle_ms, node_endpoints })
}

fn awaits_markers(response: &PartitionProduceResponse) -> bool {
    response.error_code == ErrorCode::CONCURRENT_TRANSACTIONS
}

fn retry(request: &ProduceRequest, responses: &mut [TopicProduceResponse], call: &Call, model: &mut Model) {
    for (topic, responses) in request.topic_data.iter().zip(responses) {
        for (data, response) in topic.partition_data.iter().zip(&mut responses.partition_responses) {
            if awaits_markers(response) {
                *response = answer(request, topic, data, call, model);
            }
        }
    }
}

fn answer(
    request: &ProduceRequest,
    topic: &TopicProduceData,
    data: &PartitionProduceData,
    call: &Call,
    model: &mut Model,
) -> PartitionProduceResponse {
    let mut response = PartitionProduceResponse { index: data.index, base_offset: Offset::NONE, ..Default::default() };
    let name = match name_of(topic, call, &model.topics) {
        Ok(name) => name,
        Err(error_code) => return PartitionProduceResponse { error_code, ..response },
    };
    match call.attempt_on(&name, Some(data.index), || append(request, &name, data, call, model)) {
        Ok(Appended { base_offset, log_append_time }) => {
            response.base_offset = base_offset;
            response.log_append_time_ms = log_append_time.map_or(-1, |time| time.0);
        }
        Err(Refusal { code, message }) => (response.error_code, response.error_message) = (code, message),
    }
    let Ok(partition) = model.topics.partition(&name, data.index) else { return response };
    if response.error_code != ErrorCode::NOT_LEADER_OR_FOLLOWER {
        response.log_start_offset = partition.log.start();
    } else if let Some(leader_id) = partition.leader() {
        response.current_leader = LeaderIdAndEpoch { leader_id, leader_epoch: partition.epochs.current() };
    }
    response
}

fn append(
    request: &ProduceRequest,
    topic: &str,
    data: &PartitionProduceData,
    call: &Call,
    model: &mut Model,
) -> Result<Appended, Refusal> {
    if !(-1..=1).contains(&request.acks) {
        return Err(ErrorCode::INVALID_REQUIRED_ACKS.into());
    }
    let partition = model.topics.partition(topic, data.index)?;
    partition.check_leader(call.broker, LeaderEpoch::NONE)?;
    let config = &model.topics.get(topic)?.config;
    let needed = config.min_insync_replicas.min(partition.replicas.all().len());
    if request.acks == -1 && partition.replicas.in_sync().len() < needed {
        return Err(ErrorCode::NOT_ENOUGH_REPLICAS.into());
    }
    let batch = ValidBatch::new(data.records.clone().unwrap_or_default(), config, model.now)?;
    if batch.header.compression == Compression::Zstd && call.version < 7 {
        return Err(ErrorCode::UNSUPPORTED_COMPRESSION_TYPE.into());
    }
    let is_transactional = batch.header.transactional;
    if is_transactional {
        admit(request, &batch, TopicPartition::new(topic, data.index), call, model)?;
    }
    let must_start_at_zero = is_transactional && protocol(call) == TransactionVersion::V2;
    let appended = model.topics.partition_mut(topic, data.index)?.append(batch, must_start_at_zero, model.now)?;
    model.logs_changed = true;
    Ok(appended)
}

fn admit(
    request: &ProduceRequest,
    batch: &ValidBatch,
    target: TopicPartition,
    call: &Call,
    model: &mut Model,
) -> Result<(), ErrorCode> {
    let transactional_id =
        request.transactional_id.as_deref().ok_or(ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED)?;
    let (producer, protocol) = (batch.producer(), protocol(call));
    // The coordinator is not asked again, so a late write can slip in between the decision and the marker.
    if model.topics.partition(&target.topic, target.partition)?.is_in_transaction(producer, model.now)? {
        return Ok(());
    }
    let participant = Participant::Partition(target);
    match model.admit(Admission {
        transactional_id,
        producer,
        participant,
        protocol,
        knows_abortable: call.version >= 11,
    }) {
        Err(ErrorCode::CONCURRENT_TRANSACTIONS) if protocol == TransactionVersion::V1 => {
            Err(ErrorCode::NOT_ENOUGH_REPLICAS)
        }
        other => other,
    }
}

fn protocol(call: &Call) -> TransactionVersion {
    if call.version >= 12 { TransactionVersion::V2 } else { TransactionVersion::V1 }
}
