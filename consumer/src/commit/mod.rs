//! Stores offsets, but only for partitions that the consumer has owned since it handed their records out.
//!
//! A coordinator checks the generation and not who owns a partition. So each attempt checks ownership and takes the
//! current generation in one step: if the partition moves afterwards, the generation is stale by then.

mod committed;
mod queue;
mod submit;

use std::collections::BTreeMap;

use semel_client::internal::{ErrorExt, Operation, Resource, Terms, by_topic};
use semel_client::{Error, ErrorCode, ErrorKind};
use semel_protocol::messages::{
    OffsetCommitRequest, OffsetCommitRequestPartition, OffsetCommitRequestTopic, OffsetCommitResponse,
};
use tokio::time::{Instant, sleep_until};

pub use self::committed::Committed;
pub(crate) use self::committed::read_starts;
pub(crate) use self::queue::{Commits, Reply, Round};
use self::queue::{Failures, Key};
pub(crate) use self::submit::{mark, submit, submit_and_wait, submit_marked_periodically};
use crate::errors;
use crate::membership::Member;
use crate::offsets::Progress;
use crate::shared::{Group, Shared};

const LAST_VERSION_WITH_NAMES: i16 = 9;

/// Sends commits as they come, and returns when the consumer is closing and the last has been settled.
pub(crate) async fn run_until_closed(shared: &Shared) {
    loop {
        let (round, closing) = {
            let mut state = shared.lock();
            // A listener may still commit.
            (state.commits.start(), state.is_closing() && state.assignment.notices.is_empty())
        };
        match round.zip(shared.group.as_ref()) {
            None if closing => return,
            None => shared.wake_committer.notified().await,
            Some((mut round, group)) => {
                let failures = commit(shared, group, std::mem::take(&mut round.offsets)).await;
                let mut state = shared.lock();
                if state.rewind_must_wait() {
                    shared.wake_fetcher.notify_one();
                }
                state.commits.settle(round, &failures);
                if state.release_finished() {
                    shared.wake_member.notify_one();
                }
                if !failures.is_empty() {
                    state.wake_application();
                }
            }
        }
    }
}

/// Tries each offset until it is stored, refused for good, or out of time.
async fn commit(shared: &Shared, group: &Group, mut offsets: BTreeMap<Key, Progress>) -> Failures {
    let (started, deadline) = (Instant::now(), shared.cluster.deadline());
    let (mut backoff, mut failures) = (shared.cluster.backoff(), Failures::new());
    loop {
        let (member, subscribed) = drop_unowned(shared, &mut offsets, &mut failures);
        if offsets.is_empty() {
            return failures;
        }
        let mut refusals = attempt(group, &member, &offsets, deadline).await;
        let retry_at = Instant::now() + backoff.next_pause();
        offsets.retain(|key, progress| {
            let Some(error) = refusals.remove(key) else { return false };
            let task = format!("could not commit offset {} for group {:?}", progress.offset, group.id);
            let failure = match (may_pass(&error, subscribed), error.kind()) {
                (true, kind) if retry_at < deadline => {
                    if kind == ErrorKind::Rebalanced {
                        shared.doubt_membership.notify_one();
                    }
                    return true;
                }
                (true, _) => error.context(format!("{task} in {:.1?}", started.elapsed())),
                (false, ErrorKind::Rebalanced) => error.becomes(
                    ErrorKind::Misconfigured,
                    format!("{task}, which has members, while this consumer has a manual assignment"),
                ),
                (false, _) => error.context(task),
            };
            failures.insert(key.clone(), failure.at(&key.0));
            false
        });
        if offsets.is_empty() {
            return failures;
        }
        sleep_until(retry_at).await;
    }
}

/// Returns the standing under which what remains may be committed, and whether that can change.
fn drop_unowned(shared: &Shared, offsets: &mut BTreeMap<Key, Progress>, failures: &mut Failures) -> (Member, bool) {
    let state = shared.lock();
    let unowned = offsets.extract_if(.., |(partition, tenure), _| !state.assignment.owns(partition, *tenure));
    failures.extend(unowned.map(|(key, Progress { offset, .. })| {
        let message = format!(
            "offset {offset} was not committed: since its records were handed out, the partition has been revoked or \
             lost, or its topic created again; its next owner starts at the last committed offset"
        );
        let failure = Error::new(ErrorKind::Rebalanced, message).at(&key.0);
        (key, failure)
    }));
    (state.membership.member().clone(), state.assignment.is_subscribed())
}

fn may_pass(error: &Error, subscribed: bool) -> bool {
    match error.kind() {
        // The topic has been read from, so it is gone, not late.
        ErrorKind::Unavailable => error.code() != Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
        ErrorKind::Rebalanced => subscribed,
        _ => false,
    }
}

/// Returns why each offset that was not stored was not.
async fn attempt(group: &Group, member: &Member, offsets: &BTreeMap<Key, Progress>, deadline: Instant) -> Failures {
    let terms = Terms::until(deadline).versions(0..=LAST_VERSION_WITH_NAMES);
    // A coordinator that has moved says so for every partition.
    let first_code = |response: &OffsetCommitResponse| {
        let mut partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        partitions.find(|each| each.error_code.is_error()).map_or(ErrorCode::NONE, |each| each.error_code)
    };
    let (response, first) = match group.coordinator.exchange(&request(group, member, offsets), terms, first_code).await
    {
        Ok(exchanged) => exchanged,
        Err(error) => return offsets.keys().map(|key| (key.clone(), error.clone())).collect(),
    };
    let mut codes = BTreeMap::new();
    for topic in &response.topics {
        codes
            .extend(topic.partitions.iter().map(|each| ((topic.name.as_str(), each.partition_index), each.error_code)));
    }
    let refusal = |key: &Key| {
        let error = match (codes.get(&(key.0.topic(), key.0.partition())), &first) {
            (None, _) => errors::unanswered(&key.0),
            // That one names the broker.
            (Some(&code), Err(first)) if first.code() == Some(code) => first.clone(),
            (Some(&code), _) => Error::check(code).err()?,
        };
        Some((key.clone(), error.needing(Operation::Read, Resource::Topic(&key.0.topic()))))
    };
    offsets.keys().filter_map(refusal).collect()
}

fn request(group: &Group, member: &Member, offsets: &BTreeMap<Key, Progress>) -> OffsetCommitRequest {
    let partitions = offsets.iter().map(|((partition, _), progress)| {
        let entry = OffsetCommitRequestPartition {
            partition_index: partition.partition(),
            committed_offset: progress.offset,
            committed_leader_epoch: progress.leader_epoch,
            committed_metadata: Some(progress.metadata.clone().unwrap_or_default()),
        };
        (partition, entry)
    });
    let topic = |(name, partitions)| OffsetCommitRequestTopic { name, partitions, ..Default::default() };
    OffsetCommitRequest {
        group_id: group.id.clone(),
        generation_id_or_member_epoch: member.generation.0,
        member_id: member.id.clone(),
        group_instance_id: member.instance_id.clone(),
        topics: by_topic(partitions).map(topic).collect(),
        ..Default::default()
    }
}
