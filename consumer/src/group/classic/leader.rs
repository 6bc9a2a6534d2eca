//! The duties of a classic group's leader: to assign all members' topics, and to notice when those change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use semel_client::internal::{AutoCreate, ErrorExt};
use semel_client::{Error, ErrorKind};
use semel_protocol::messages::{JoinGroupResponseMember, SyncGroupRequestAssignment};
use tokio::time::{Instant, sleep};

use super::payload::{Subscription, encode_assignment};
use super::sticky;
use crate::shared::Shared;

/// The topics as they were when they were assigned.
pub(super) struct Survey {
    topics: Vec<Arc<str>>,
    partition_counts: BTreeMap<String, i32>,
    /// Why the others have none.
    missing: Vec<Error>,
}

impl Survey {
    async fn take(shared: &Shared, topics: Vec<Arc<str>>, deadline: Instant) -> Result<Self, Error> {
        let (mut partition_counts, mut missing) = (BTreeMap::new(), Vec::new());
        for lookup in shared.cluster.metadata(&topics, AutoCreate::No, deadline).await? {
            match lookup {
                Ok(topic) => drop(partition_counts.insert(topic.name.to_string(), topic.partitions.len() as i32)),
                Err(error) => missing.push(error),
            }
        }
        Ok(Self { topics, partition_counts, missing })
    }

    /// Why a topic cannot be assigned, if waiting will not help.
    pub fn refusal(&self) -> Option<Error> {
        let refusal = self.missing.iter().find(|error| error.kind() != ErrorKind::Unavailable)?;
        Some(refusal.clone().context("a topic of the group cannot be assigned"))
    }

    /// Completes when a topic has appeared, gone or grown.
    pub async fn outdated(&self, shared: &Shared) {
        let routine = shared.cluster.settings().metadata_max_age;
        let soon = routine.min(shared.settings.heartbeat_interval);
        let mut hurry = !self.missing.is_empty();
        loop {
            sleep(if hurry { soon } else { routine }).await;
            match Self::take(shared, self.topics.clone(), shared.cluster.deadline()).await {
                Ok(now) if now.partition_counts != self.partition_counts => return,
                survey => hurry = survey.is_err() || !self.missing.is_empty(),
            }
        }
    }
}

pub(super) async fn assign(
    shared: &Shared,
    mut members: Vec<JoinGroupResponseMember>,
    deadline: Instant,
) -> Result<(Vec<SyncGroupRequestAssignment>, Survey), Error> {
    members.sort_by(|first, second| first.member_id.cmp(&second.member_id));
    // Going on without one could give away partitions that it owns.
    let decode = |member: &JoinGroupResponseMember| {
        Subscription::decode(member.metadata.clone())
            .map_err(|error| error.context(format!("member {:?}", member.member_id)))
    };
    let subscriptions = members.iter().map(decode).collect::<Result<Vec<_>, _>>()?;
    let topics: BTreeSet<_> = subscriptions.iter().flat_map(|each| &each.topics).map(String::as_str).collect();
    let survey = Survey::take(shared, topics.into_iter().map(Arc::from).collect(), deadline).await?;
    for error in &survey.missing {
        tracing::warn!(%error, "a subscribed topic is left out until it can be read");
    }
    let assigned = members.into_iter().zip(sticky::assign(&subscriptions, &survey.partition_counts));
    let assignments = assigned.map(|(JoinGroupResponseMember { member_id, .. }, partitions)| {
        Ok(SyncGroupRequestAssignment { member_id, assignment: encode_assignment(&partitions)? })
    });
    Ok((assignments.collect::<Result<_, Error>>()?, survey))
}
