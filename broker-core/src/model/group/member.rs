//! A member of a classic group, and what passes between it and the coordinator.

use std::time::Duration;

use bytes::Bytes;
use semel_protocol::ErrorCode;

use crate::model::CallId;
use crate::time::Time;

/// Who a request says that it comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Identity<'a> {
    pub member_id: &'a str,
    pub instance_id: Option<&'a str>,
}

/// An assignor that a member supports, with its subscription in that assignor's terms.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Protocol {
    pub name: String,
    pub metadata: Bytes,
}

/// What a member states each time it joins.
#[derive(Clone, Debug)]
pub(crate) struct Profile {
    pub client_id: String,
    pub client_host: String,
    pub instance_id: Option<String>,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    pub protocols: Vec<Protocol>,
}

impl Profile {
    pub fn metadata_for(&self, protocol: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|each| each.name == protocol).map(|each| &each.metadata)
    }
}

#[derive(Debug)]
pub(crate) struct Member {
    pub profile: Profile,
    pub assignment: Bytes,
    pub(super) heard_at: Time,
    pub(super) join: Option<CallId>,
    pub(super) sync: Option<CallId>,
    pub(super) has_synced: bool,
}

impl Member {
    pub(super) fn new(profile: Profile, now: Time) -> Self {
        Self { profile, assignment: Bytes::new(), heard_at: now, join: None, sync: None, has_synced: false }
    }

    /// A member cannot heartbeat while the coordinator holds its request, so its session does not run then.
    pub(super) fn expires_at(&self) -> Time {
        if self.join.or(self.sync).is_some() { Time::NEVER } else { self.heard_at.after(self.profile.session_timeout) }
    }
}

/// The end of a round of joining, as told to one member.
#[derive(Debug)]
pub(crate) struct Joined {
    pub generation: i32,
    pub protocol_type: Option<String>,
    pub protocol_name: Option<String>,
    pub leader: String,
    pub member_id: String,
    /// Empty except for the leader.
    pub members: Vec<Subscriber>,
    pub skip_assignment: bool,
}

#[derive(Debug)]
pub(crate) struct Subscriber {
    pub member_id: String,
    pub instance_id: Option<String>,
    pub metadata: Bytes,
}

#[derive(Debug)]
pub(crate) struct Synced {
    pub protocol_type: Option<String>,
    pub protocol_name: Option<String>,
    pub assignment: Bytes,
}

/// The coordinator's answer to a JoinGroup or SyncGroup, which may come long after the request.
#[derive(Debug)]
pub(crate) enum Answer {
    Joined(Joined),
    Synced(Synced),
    MemberIdRequired(String),
    Refused(ErrorCode),
}
