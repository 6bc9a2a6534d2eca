//! A member's standing in a classic group, and what each failure does to it. It does no I/O.

use std::time::Duration;

use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorCode, ErrorKind};
use tokio::time::Instant;

use crate::membership::{Generation, Member};

/// A join without an id takes a static member's place. With this one it only learns whether that place is free.
const NO_MEMBERS_ID: &str = "displaced";

/// What a failed request means for the partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// Nothing yet.
    Retry,
    /// They stay, and are claimed in a new round.
    Rejoin,
    /// Others may have them by now.
    Lost,
    /// They are lost, and another instance has this one's id.
    Fenced,
}

#[derive(Debug)]
pub(super) struct Session {
    /// Has the generation of the last join, even if its assignment never came: the claims made in it still stand.
    pub member: Member,
    /// The last generation under this member id, which each join reports, also after a loss. A coordinator answers a
    /// join that equals the one before with the same generation, in which work from before the loss could still commit.
    pub latest_generation: Generation,
    /// Joins without a member id that got no answer. One that arrives late takes a static member's place.
    pub stray_joins: usize,
    timeout: Duration,
    rebalance_timeout: Duration,
    patience: Duration,
    /// When the coordinator last showed that it counts this member.
    last_heard: Instant,
    failing_since: Option<Instant>,
    /// Since when something else has had this member's instance id.
    displaced_since: Option<Instant>,
}

impl Session {
    pub fn new(timeout: Duration, rebalance_timeout: Duration, patience: Duration, now: Instant) -> Self {
        Self {
            member: Member::OUTSIDER,
            latest_generation: Generation::NONE,
            stray_joins: 0,
            timeout,
            rebalance_timeout,
            patience,
            last_heard: now,
            failing_since: None,
            displaced_since: None,
        }
    }

    pub fn heard(&mut self, now: Instant) {
        (self.last_heard, self.displaced_since) = (now, None);
    }

    /// Notes that a heartbeat or a whole rebalance has gone through.
    pub fn succeeded(&mut self, now: Instant) {
        self.heard(now);
        self.failing_since = None;
    }

    /// When the coordinator gives up on this member, unless it hears from it.
    pub fn expiry(&self) -> Instant {
        self.last_heard + self.timeout
    }

    pub fn judge(&mut self, error: &Error, now: Instant) -> Verdict {
        match error.code() {
            Some(ErrorCode::REBALANCE_IN_PROGRESS) => {
                self.succeeded(now);
                return Verdict::Rejoin;
            }
            Some(ErrorCode::FENCED_INSTANCE_ID) if !self.may_be_displaced_by_itself(now) => return Verdict::Fenced,
            Some(ErrorCode::FENCED_INSTANCE_ID) if self.member.id.is_empty() => self.member.id = NO_MEMBERS_ID.into(),
            Some(ErrorCode::UNKNOWN_MEMBER_ID) => {
                self.member.id.clear();
                self.latest_generation = Generation::NONE;
            }
            Some(ErrorCode::FENCED_INSTANCE_ID | ErrorCode::ILLEGAL_GENERATION) => {}
            _ if now < self.expiry() => return Verdict::Retry,
            _ => {}
        }
        self.member.generation = Generation::NONE;
        Verdict::Lost
    }

    /// A stray join sends no heartbeats, so it outlives its round by one session at most. Until then this member keeps
    /// asking under its old id, which cannot fence a real successor.
    fn may_be_displaced_by_itself(&mut self, now: Instant) -> bool {
        let lasted = now - *self.displaced_since.get_or_insert(now);
        self.stray_joins > 0 && lasted <= self.rebalance_timeout + self.timeout
    }

    /// What to tell the application, if the failure will not pass by itself or has lasted too long.
    pub fn complaint(&mut self, error: &Error, group: &str, now: Instant) -> Option<Error> {
        let task = format!("could not take part in group {group:?}");
        if !may_pass(error) {
            return Some(error.clone().context(task));
        }
        let lasted = now - *self.failing_since.get_or_insert(now);
        (lasted >= self.patience).then(|| {
            self.failing_since = Some(now);
            error.clone().context(format!("{task} for {lasted:.1?}, and keeps trying"))
        })
    }
}

pub(super) fn may_pass(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Rebalanced)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn joined(now: Instant) -> Session {
        let member = Member { generation: Generation(4), id: "m".into(), instance_id: None };
        Session { member, ..Session::new(45 * SECOND, 300 * SECOND, 60 * SECOND, now) }
    }

    #[test]
    fn each_refusal_takes_away_only_what_it_must() {
        for (code, seconds, verdict, generation, id) in [
            (ErrorCode::REBALANCE_IN_PROGRESS, 100, Verdict::Rejoin, 4, "m"),
            (ErrorCode::ILLEGAL_GENERATION, 0, Verdict::Lost, -1, "m"),
            (ErrorCode::UNKNOWN_MEMBER_ID, 0, Verdict::Lost, -1, ""),
            (ErrorCode::NOT_COORDINATOR, 44, Verdict::Retry, 4, "m"),
            (ErrorCode::NOT_COORDINATOR, 45, Verdict::Lost, -1, "m"),
        ] {
            let start = Instant::now();
            let mut session = joined(start);
            assert_eq!(session.judge(&Error::from_code(code, None), start + seconds * SECOND), verdict, "{code}");
            assert_eq!((session.member.generation.0, session.member.id.as_str()), (generation, id), "{code}");
        }
    }

    #[test]
    fn only_a_member_with_a_stray_join_waits_for_its_instance_id_and_not_for_ever() {
        let (start, refusal) = (Instant::now(), Error::from_code(ErrorCode::FENCED_INSTANCE_ID, None));
        assert_eq!(joined(start).judge(&refusal, start), Verdict::Fenced);

        let mut session = Session { stray_joins: 1, ..joined(start) };
        let verdicts = [0, 345, 346].map(|seconds| session.judge(&refusal, start + seconds * SECOND));
        assert_eq!(verdicts, [Verdict::Lost, Verdict::Lost, Verdict::Fenced]);
        assert_eq!(session.member.id, "m");
    }

    #[test]
    fn a_passing_failure_is_told_once_per_deadline_and_a_lasting_one_at_once() {
        let start = Instant::now();
        let mut session = joined(start);
        let mut complain =
            |code, seconds| session.complaint(&Error::from_code(code, None), "g", start + seconds * SECOND);
        let told = [0, 59, 60, 61, 120].map(|seconds| complain(ErrorCode::NOT_COORDINATOR, seconds).is_some());
        assert_eq!(told, [false, false, true, false, true]);
        assert_eq!(complain(ErrorCode::GROUP_AUTHORIZATION_FAILED, 121).unwrap().kind(), ErrorKind::Denied);
    }
}
