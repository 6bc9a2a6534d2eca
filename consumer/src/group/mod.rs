//! Membership of a group on the classic protocol.
//!
//! It never waits for the application. A partition that is being revoked is claimed in each round until it has been
//! released, which keeps it from others while the rest of the group carries on.

mod leader;
mod payload;
mod session;
mod sticky;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::future::pending;
use std::time::Duration;

use semel_client::internal::{Backoff, Coordinator, Terms, millis};
use semel_client::{Error, ErrorCode, TopicPartition};
use semel_protocol::messages::{
    HeartbeatRequest, JoinGroupRequest, JoinGroupRequestProtocol, JoinGroupResponse, LeaveGroupRequest,
    LeaveGroupResponse, MemberIdentity, SyncGroupRequest, SyncGroupRequestAssignment,
};
use tokio::time::{Instant, sleep, timeout};

use self::leader::Survey;
use self::payload::{Subscription, decode_assignment};
use self::session::{Session, Verdict, may_pass};
use crate::errors::REST;
use crate::membership::{Generation, Member};
use crate::shared::{Group, Shared};

const PROTOCOL_TYPE: &str = "consumer";
const ASSIGNOR: &str = "cooperative-sticky";
/// Java's default. A round lasts as long as its slowest member takes to rejoin, up to this.
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(300);
/// Leaving only saves the group the session timeout, so it must not hold up a shutdown for long.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct ClassicMember<'a> {
    shared: &'a Shared,
    group: &'a Group,
    /// Its own connection, which a join blocks.
    coordinator: Coordinator,
    topics: BTreeSet<String>,
    session: Session,
    backoff: Backoff,
}

impl<'a> ClassicMember<'a> {
    pub fn new(shared: &'a Shared, group: &'a Group, topics: BTreeSet<String>) -> Self {
        let patience = shared.cluster.settings().operation_timeout;
        let session = Session::new(shared.settings.session_timeout, patience, Instant::now());
        let coordinator = Coordinator::of_group(&shared.cluster, &group.id);
        Self { shared, group, coordinator, topics, session, backoff: shared.cluster.backoff() }
    }

    pub async fn run(&mut self) -> Infallible {
        let (shared, mut reason) = (self.shared, "the consumer has started");
        loop {
            tracing::info!(group = self.group.id, reason, "joining the group");
            let survey = self.rebalance(reason).await;
            reason = tokio::select! {
                biased;
                reason = self.keep_alive() => reason,
                () = released(shared) => "the consumer has released partitions",
                () = outdated(shared, survey) => "a topic has appeared, gone or grown",
            };
        }
    }

    pub async fn leave(self) -> Result<(), Error> {
        let Member { id, instance_id, .. } = self.session.member;
        if id.is_empty() {
            return Ok(());
        }
        let reason = Some("the consumer is closing".into());
        let members = vec![MemberIdentity { member_id: id.clone(), group_instance_id: instance_id, reason }];
        let request = LeaveGroupRequest { group_id: self.group.id.clone(), member_id: id, members };
        let code = |response: &LeaveGroupResponse| {
            let mut codes = response.members.iter().map(|member| member.error_code).chain([response.error_code]);
            codes.find(|&code| code.is_error() && code != ErrorCode::UNKNOWN_MEMBER_ID).unwrap_or(ErrorCode::NONE)
        };
        let deadline = self.shared.cluster.deadline().min(Instant::now() + LEAVE_TIMEOUT);
        let attempt = || self.group.coordinator.call(&request, Terms::until(deadline), code);
        let task = format!("leave group {:?}", self.group.id);
        self.shared.cluster.persist(task, deadline, attempt).await.map(drop)
    }

    /// Goes through rounds until one yields an assignment. Returns what it was made from, if this member made it.
    async fn rebalance(&mut self, reason: &str) -> Option<Survey> {
        loop {
            match self.round(reason).await {
                Ok(survey) => return survey,
                Err(error) => {
                    self.handle(&error);
                    sleep(if may_pass(&error) { self.backoff.next_pause() } else { REST }).await;
                }
            }
        }
    }

    async fn round(&mut self, reason: &str) -> Result<Option<Survey>, Error> {
        let joined = self.join(reason).await?;
        let (mut assignments, mut survey) = (Vec::new(), None);
        if joined.leader == joined.member_id {
            let assigned = leader::assign(self.shared, joined.members, self.session.expiry()).await?;
            (assignments, survey) = (assigned.0, Some(assigned.1));
        }
        let partitions = self.sync(assignments).await?;
        self.session.succeeded(Instant::now());
        self.backoff.reset();
        let member = self.session.member.clone();
        tracing::info!(group = self.group.id, generation = member.generation.0, ?partitions, "assigned");
        // In one step, so that no record of a revoked partition is handed out under the new generation.
        self.shared.update(|state| {
            state.membership = state.membership.succeeded_by(member);
            state.assignment.reconcile(&partitions);
            state.group_failure = survey.as_ref().and_then(Survey::refusal);
            state.joined = true;
        });
        Ok(survey)
    }

    async fn join(&mut self, reason: &str) -> Result<JoinGroupResponse, Error> {
        loop {
            let (request, terms) = (self.join_request(reason)?, self.held_terms());
            let (response, verdict) = self.coordinator.exchange(&request, terms, |it| it.error_code).await?;
            let member = &mut self.session.member;
            if response.error_code == ErrorCode::MEMBER_ID_REQUIRED
                && member.id.is_empty()
                && !response.member_id.is_empty()
            {
                member.id = response.member_id;
                continue;
            }
            verdict?;
            (member.id, member.generation) = (response.member_id.clone(), Generation(response.generation_id));
            self.session.heard(Instant::now());
            return Ok(response);
        }
    }

    fn join_request(&self, reason: &str) -> Result<JoinGroupRequest, Error> {
        let member = &self.session.member;
        let owned = self.shared.lock().assignment.claim();
        let metadata = Subscription { topics: self.topics.clone(), owned, generation: member.generation.0 }.encode()?;
        Ok(JoinGroupRequest {
            group_id: self.group.id.clone(),
            session_timeout_ms: millis(self.shared.settings.session_timeout),
            rebalance_timeout_ms: millis(REBALANCE_TIMEOUT),
            member_id: member.id.clone(),
            group_instance_id: member.instance_id.clone(),
            protocol_type: PROTOCOL_TYPE.into(),
            protocols: vec![JoinGroupRequestProtocol { name: ASSIGNOR.into(), metadata }],
            reason: Some(reason.into()),
        })
    }

    async fn sync(&self, assignments: Vec<SyncGroupRequestAssignment>) -> Result<BTreeSet<TopicPartition>, Error> {
        let member = &self.session.member;
        let request = SyncGroupRequest {
            group_id: self.group.id.clone(),
            generation_id: member.generation.0,
            member_id: member.id.clone(),
            group_instance_id: member.instance_id.clone(),
            protocol_type: Some(PROTOCOL_TYPE.into()),
            protocol_name: Some(ASSIGNOR.into()),
            assignments,
        };
        decode_assignment(self.coordinator.call(&request, self.held_terms(), |it| it.error_code).await?.assignment)
    }

    /// For requests that the coordinator holds until the other members have had their say.
    fn held_terms(&self) -> Terms {
        Terms::until(self.shared.cluster.deadline() + REBALANCE_TIMEOUT).held_for(REBALANCE_TIMEOUT)
    }

    /// Sends heartbeats until there is a reason to rejoin.
    async fn keep_alive(&mut self) -> &'static str {
        let interval = self.shared.settings.heartbeat_interval;
        let mut pause = interval;
        loop {
            let _ = timeout(pause, self.shared.doubt_membership.notified()).await;
            let Err(error) = self.heartbeat().await else {
                self.session.succeeded(Instant::now());
                self.backoff.reset();
                pause = interval;
                continue;
            };
            match self.handle(&error) {
                Verdict::Retry if may_pass(&error) => pause = self.backoff.next_pause().min(interval),
                Verdict::Retry => pause = interval,
                Verdict::Rejoin => return "the group is rebalancing",
                Verdict::Lost => return "the consumer has lost its membership",
            }
        }
    }

    async fn heartbeat(&self) -> Result<(), Error> {
        let member = &self.session.member;
        let request = HeartbeatRequest {
            group_id: self.group.id.clone(),
            generation_id: member.generation.0,
            member_id: member.id.clone(),
            group_instance_id: member.instance_id.clone(),
        };
        self.coordinator.call(&request, Terms::until(self.session.expiry()), |it| it.error_code).await.map(drop)
    }

    fn handle(&mut self, error: &Error) -> Verdict {
        let (group, now) = (&self.group.id, Instant::now());
        let complaint = self.session.complaint(error, group, now);
        let verdict = self.session.judge(error, now);
        tracing::debug!(group, %error, ?verdict, "a request to the coordinator failed");
        self.shared.update(|state| {
            let partitions = if verdict == Verdict::Lost { state.assignment.lose() } else { Vec::new() };
            if !partitions.is_empty() {
                tracing::warn!(group, %error, ?partitions, "lost");
            }
            state.group_failure = complaint.or(state.group_failure.take());
        });
        verdict
    }
}

async fn released(shared: &Shared) {
    while !shared.lock().assignment.has_release_to_announce() {
        shared.wake_member.notified().await;
    }
}

async fn outdated(shared: &Shared, survey: Option<Survey>) {
    match survey {
        Some(survey) => survey.outdated(shared).await,
        None => pending().await,
    }
}
