//! Fetch, v4 to v18.
//!
//! Waits until `min_bytes` are there, a partition has an error, or `max_wait_ms` passes. The first batch is returned
//! whatever its size; after it the limits cut anywhere, even inside a batch. A read_committed fetch stops at the last
//! stable offset and lists the aborted transactions that overlap it. From v11 a follower serves too, from v13 topics go
//! by id, and from v16 a leadership error names the leader. No session is ever opened, which a broker is free to
//! decide. A throttled fetch is empty.

use bytes::Bytes;
use semel_protocol::messages::*;
use semel_protocol::{ErrorCode, Offset};

use super::{Call, Handler, Outcome, Target, Wake};
use crate::model::Model;
use crate::model::partition::{Excerpt, Isolation, Partition};
use crate::model::topics::Topics;
use crate::time::{Time, millis};

/// Kafka's `fetch.max.bytes`.
const MAX_RESPONSE_BYTES: usize = 55 << 20;

const SESSION_ERRORS: &[ErrorCode] = &[
    ErrorCode::FETCH_SESSION_ID_NOT_FOUND,
    ErrorCode::INVALID_FETCH_SESSION_EPOCH,
    ErrorCode::FETCH_SESSION_TOPIC_ID_ERROR,
];

impl Handler for FetchRequest {
    fn targets(&self, call: &Call, topics: &Topics) -> Vec<Target> {
        let of_topic = |topic: &FetchTopic| {
            let name = name_of(topic, call, topics).unwrap_or_default();
            Target::partitions(&name, topic.partitions.iter().map(|asked| asked.partition))
        };
        self.topics.iter().flat_map(of_topic).collect()
    }

    fn serve(self, call: &Call, model: &mut Model) -> Outcome<FetchResponse> {
        let is_incremental = !matches!(self.session_epoch, 0 | -1);
        let error =
            call.injected_among(SESSION_ERRORS).or(is_incremental.then_some(ErrorCode::FETCH_SESSION_ID_NOT_FOUND));
        if error.is_some() || call.throttle_ms > 0 {
            let error_code = error.unwrap_or(ErrorCode::NONE);
            return Outcome::Reply(FetchResponse {
                error_code,
                throttle_time_ms: call.throttle_ms,
                ..Default::default()
            });
        }
        let deadline = model.now.after(millis(self.max_wait_ms));
        poll(self, deadline, call, model)
    }
}

fn name_of(topic: &FetchTopic, call: &Call, topics: &Topics) -> Result<String, ErrorCode> {
    topics.resolve(call.version >= 13, &topic.topic, topic.topic_id)
}

/// One partition's answer, with its records not yet copied together.
struct Read {
    data: PartitionData,
    excerpt: Excerpt,
}

struct Reader<'a> {
    call: &'a Call,
    topics: &'a Topics,
    isolation: Isolation,
    max_bytes: usize,
    bytes_read: usize,
}

fn poll(request: FetchRequest, deadline: Time, call: &Call, model: &Model) -> Outcome<FetchResponse> {
    let isolation = Isolation::from_wire(request.isolation_level);
    let max_bytes = size(request.max_bytes);
    let mut reader = Reader { call, topics: &model.topics, isolation, max_bytes, bytes_read: 0 };
    let reads: Vec<_> = request.topics.iter().map(|topic| reader.read_topic(topic)).collect();

    let has_error = reads.iter().flatten().any(|read| read.data.error_code != ErrorCode::NONE);
    let has_enough = reader.bytes_read >= size(request.min_bytes) || reads.iter().all(Vec::is_empty);
    if has_error || has_enough || model.now >= deadline {
        Outcome::Reply(respond(request, reads, call))
    } else {
        Outcome::wait(Wake::LogChangeOr(deadline), move |call, model| poll(request, deadline, call, model))
    }
}

fn size(bytes: i32) -> usize {
    usize::try_from(bytes).unwrap_or(0).min(MAX_RESPONSE_BYTES)
}

impl Reader<'_> {
    fn read_topic(&mut self, topic: &FetchTopic) -> Vec<Read> {
        let (call, topics) = (self.call, self.topics);
        let name = name_of(topic, call, topics);
        let read_partition = |asked: &FetchPartition| {
            let name = name.as_deref().map_err(|error| *error);
            let partition = name.and_then(|name| topics.partition(name, asked.partition));
            let read =
                name.and_then(|name| call.attempt_on(name, Some(asked.partition), || self.read(partition?, asked)));
            read.unwrap_or_else(|error| failure(asked, error, partition.ok().filter(|_| call.version >= 16)))
        };
        topic.partitions.iter().map(read_partition).collect()
    }

    fn read(&mut self, partition: &Partition, asked: &FetchPartition) -> Result<Read, ErrorCode> {
        let check = if self.call.version >= 11 { Partition::check_replica } else { Partition::check_leader };
        check(partition, self.call.broker, asked.current_leader_epoch)?;
        let from = asked.fetch_offset;
        if from < partition.log.start() || from > partition.log.end() {
            return Err(ErrorCode::OFFSET_OUT_OF_RANGE);
        }
        let limit = size(asked.partition_max_bytes).min(self.max_bytes.saturating_sub(self.bytes_read));
        let excerpt = partition.log.read(from, partition.visible_end(self.isolation), limit, self.bytes_read == 0);
        self.bytes_read += excerpt.len;
        let aborted = || {
            let overlapping = (excerpt.len > 0).then(|| partition.transactions.aborted_in(from..excerpt.next_offset));
            let entries = overlapping.into_iter().flatten();
            entries
                .map(|each| AbortedTransaction { producer_id: each.producer, first_offset: each.first_offset })
                .collect()
        };
        let data = PartitionData {
            partition_index: asked.partition,
            high_watermark: partition.high_watermark(),
            last_stable_offset: partition.last_stable_offset(),
            log_start_offset: partition.log.start(),
            aborted_transactions: (self.isolation == Isolation::Committed).then(aborted),
            ..Default::default()
        };
        Ok(Read { data, excerpt })
    }
}

fn failure(asked: &FetchPartition, error_code: ErrorCode, hint_from: Option<&Partition>) -> Read {
    let mut data = PartitionData {
        partition_index: asked.partition,
        error_code,
        high_watermark: Offset::NONE,
        ..Default::default()
    };
    if matches!(error_code, ErrorCode::NOT_LEADER_OR_FOLLOWER | ErrorCode::FENCED_LEADER_EPOCH)
        && let Some(partition) = hint_from
        && let Some(leader_id) = partition.leader()
    {
        data.current_leader = LeaderIdAndEpoch { leader_id, leader_epoch: partition.epochs.current() };
    }
    Read { data, excerpt: Excerpt::default() }
}

fn respond(request: FetchRequest, reads: Vec<Vec<Read>>, call: &Call) -> FetchResponse {
    let node_endpoints = call.endpoints_of(reads.iter().flatten().map(|read| read.data.current_leader.leader_id));
    let fill = |read: Read| PartitionData { records: Some(Bytes::from(read.excerpt.slices.concat())), ..read.data };
    let answer_topic = |(asked, reads): (FetchTopic, Vec<Read>)| FetchableTopicResponse {
        topic: asked.topic,
        topic_id: asked.topic_id,
        partitions: reads.into_iter().map(fill).collect(),
    };
    FetchResponse {
        responses: request.topics.into_iter().zip(reads).map(answer_topic).collect(),
        node_endpoints,
        ..Default::default()
    }
}
