//! One assigned partition: where it is, and what it needs next.

use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorKind, Offset, Timestamp};
use semel_protocol::TopicId;
use tokio::time::Instant;

use super::Rules;
use crate::commit::Round;
use crate::errors::REST;
use crate::membership::Tenure;
use crate::{Committed, ResetPolicy, SeekTo};

/// Stamps the requests and buffers of a partition. Whatever has another stamp than its slot is void.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    pub tenure: Tenure,
    serial: u64,
}

/// What to ask of the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Committed,
    Listed(Listing),
    Records(Offset),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Listing {
    First,
    Last,
    At(Timestamp),
}

/// What the cluster said to a [`Need`].
#[derive(Debug)]
pub(crate) enum Answer {
    /// What the group has committed, if anything.
    Committed(Option<Committed>),
    /// The listed offset, if there is one.
    Found(Option<Offset>),
    /// `next` is where to fetch from now, unless what was fetched ends in a [`Stop`].
    Fetched {
        topic: TopicId,
        next: Option<Offset>,
    },
    /// An open transaction has offsets for the partition. It ends by its own timeout, so this has no deadline.
    Unstable(Error),
    Failed(Error),
}

/// Why reading cannot go on after some records, which are handed out first.
#[derive(Debug)]
pub(crate) enum Stop {
    OutOfRange,
    Unreadable(Error),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    /// `position` is the next offset to hand out, as of the reader's last word. `ahead` is the next to fetch.
    At {
        position: Offset,
        ahead: Option<Offset>,
    },
    Committed,
    Beginning,
    End,
    /// The end, because the reset policy says so.
    Latest,
    /// The end is looked up first. Afterwards, it could lie past records that arrived in between.
    Time {
        time: Timestamp,
        end: Option<Offset>,
    },
    /// Only a seek helps.
    Nowhere(&'static str),
}

impl Place {
    fn at(offset: Offset) -> Self {
        Self::At { position: offset, ahead: Some(offset) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Held,
    /// The group wants it back, and the application may be working on its records.
    Revoking,
    /// The application is done. It goes when the commits up to this round are settled.
    Finished(Round),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Activity {
    Ready,
    Asking,
    /// For the next refresh of the metadata.
    Waiting,
    /// After a failure that was reported.
    Resting(Instant),
}

#[derive(Debug)]
pub(super) struct Trouble {
    pub since: Instant,
    pub cause: Error,
}

#[derive(Debug)]
pub(crate) struct Slot {
    ticket: Ticket,
    pub(super) stage: Stage,
    pub(super) activity: Activity,
    pub(super) trouble: Option<Trouble>,
    /// What the application has yet to be told.
    pub(super) failure: Option<Error>,
    /// When it last had records fetched, counted in such fetches.
    pub(super) served: u64,
    paused: bool,
    place: Place,
    /// Where this tenure began. It follows the position until the first record is handed out.
    origin: Place,
    started: bool,
    /// Where the policy `Latest` last led. A rewind must come back here, not to a later end.
    last_reset: Option<Offset>,
    /// The incarnation of the topic that the position counts in.
    topic: TopicId,
    /// The latest answer about the committed offset, until a runner takes it.
    lookup: Option<Option<Committed>>,
    /// Whether this tenure began with the topic being created again, and no runner has started on it.
    is_reborn: bool,
    /// Whether a position that is not in the log is an error, whatever the reset policy.
    forbids_reset: bool,
}

impl Slot {
    pub(super) fn new(tenure: Tenure, rules: &Rules) -> Self {
        let origin = match rules.reset_policy {
            ResetPolicy::Earliest => Place::Beginning,
            ResetPolicy::Latest => Place::Latest,
            ResetPolicy::Fail => Place::Nowhere("there is no committed offset"),
        };
        Self::starting(tenure, if rules.has_group { Place::Committed } else { origin }, origin)
    }

    fn starting(tenure: Tenure, place: Place, origin: Place) -> Self {
        Self {
            ticket: Ticket { tenure, serial: 0 },
            stage: Stage::Held,
            activity: Activity::Waiting,
            trouble: None,
            failure: None,
            served: 0,
            paused: false,
            place,
            origin,
            started: false,
            last_reset: None,
            topic: TopicId::NONE,
            lookup: None,
            is_reborn: false,
            forbids_reset: false,
        }
    }

    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    pub fn is_revoking(&self) -> bool {
        self.stage == Stage::Revoking
    }

    pub fn is_paused(&self) -> bool {
        self.paused
    }

    pub fn forbid_reset(&mut self, forbid: bool) {
        self.forbids_reset = forbid;
    }

    /// Pauses, and looks up the committed offset afresh, for [`take_lookup`](Self::take_lookup).
    pub fn start_over(&mut self) {
        self.void();
        let is_reborn = std::mem::take(&mut self.is_reborn);
        (self.place, self.lookup) = if is_reborn { (self.origin, Some(None)) } else { (Place::Committed, None) };
        (self.paused, self.forbids_reset) = (true, false);
    }

    pub fn take_lookup(&mut self) -> Option<Option<Committed>> {
        self.lookup.take()
    }

    pub fn position(&self) -> Option<Offset> {
        match self.place {
            Place::At { position, .. } => Some(position),
            _ => None,
        }
    }

    /// The position, or why it cannot be found, or `None` while it is being looked up.
    pub fn take_position(&mut self) -> Option<Result<Offset, Error>> {
        self.position().map(Ok).or_else(|| self.failure.take().map(Err))
    }

    pub fn last_trouble(&self) -> Option<&Error> {
        self.trouble.as_ref().map(|trouble| &trouble.cause)
    }

    /// Whether it will probably want records in a moment, but cannot ask for them yet.
    pub(super) fn is_on_its_way(&self) -> bool {
        self.activity == Activity::Waiting || self.activity == Activity::Asking && self.position().is_none()
    }

    pub(super) fn need(&mut self, now: Instant) -> Option<Need> {
        match self.place {
            _ if self.activity != Activity::Ready => None,
            Place::At { ahead, .. } => ahead.filter(|_| !self.paused && self.stage == Stage::Held).map(Need::Records),
            Place::Committed => Some(Need::Committed),
            Place::Beginning => Some(Need::Listed(Listing::First)),
            Place::End | Place::Latest | Place::Time { end: None, .. } => Some(Need::Listed(Listing::Last)),
            Place::Time { time, .. } => Some(Need::Listed(Listing::At(time))),
            Place::Nowhere(why) => {
                let message = format!("{why}, and the reset policy is Fail; seek to where reading should go on");
                self.rest(Error::new(ErrorKind::OutOfRange, message), now);
                None
            }
        }
    }

    pub(super) fn answer(&mut self, answer: Answer, now: Instant) {
        self.activity = Activity::Ready;
        let since = self.trouble.take().map_or(now, |trouble| trouble.since);
        match answer {
            Answer::Committed(committed) => {
                self.found(committed.as_ref().map(Committed::offset), since);
                self.lookup = Some(committed);
            }
            Answer::Found(offset) => self.found(offset, since),
            Answer::Fetched { topic, next } => {
                self.topic = topic;
                if let Place::At { ahead, .. } = &mut self.place {
                    *ahead = next;
                }
            }
            Answer::Unstable(cause) => self.wait(Trouble { since: now, cause }),
            Answer::Failed(cause) if cause.kind() == ErrorKind::Unavailable => self.wait(Trouble { since, cause }),
            Answer::Failed(cause) => self.rest(cause, now),
        }
    }

    fn found(&mut self, offset: Option<Offset>, since: Instant) {
        let place = match (self.place, offset) {
            (Place::Committed, None) => self.origin,
            (Place::Time { time, end: None }, Some(end)) => Place::Time { time, end: Some(end) },
            (_, Some(offset)) | (Place::Time { end: Some(offset), .. }, None) => Place::at(offset),
            (_, None) => {
                let cause = Error::new(ErrorKind::Unavailable, "the leader listed no offset");
                return self.wait(Trouble { since, cause });
            }
        };
        if self.place == Place::Latest {
            self.last_reset = offset;
        }
        self.go_to(place);
    }

    fn wait(&mut self, trouble: Trouble) {
        self.activity = Activity::Waiting;
        self.trouble = Some(trouble);
    }

    fn rest(&mut self, failure: Error, now: Instant) {
        self.activity = Activity::Resting(now + REST);
        self.failure = Some(failure);
    }

    /// Takes the reader's word on how far it has come.
    pub fn advance(&mut self, to: Offset, handed_out: bool) {
        if let Place::At { position, .. } = &mut self.place {
            *position = to;
        }
        self.started |= handed_out;
    }

    /// Acts on a stop that the reader has come to.
    pub(super) fn stop(&mut self, stop: Stop, rules: &Rules, now: Instant) {
        self.void();
        let Some(position) = self.position() else { return };
        match (stop, if self.forbids_reset { ResetPolicy::Fail } else { rules.reset_policy }) {
            (Stop::Unreadable(error), _) => self.rest(error, now),
            (Stop::OutOfRange, ResetPolicy::Earliest) => self.go_to(Place::Beginning),
            (Stop::OutOfRange, ResetPolicy::Latest) => {
                self.go_to(self.last_reset.filter(|reset| *reset > position).map_or(Place::Latest, Place::at));
            }
            (Stop::OutOfRange, ResetPolicy::Fail) => {
                let message =
                    format!("offset {position} is not in the log, and the reset policy is Fail; seek to go on");
                self.rest(Error::new(ErrorKind::OutOfRange, message), now);
            }
        }
    }

    pub fn seek(&mut self, to: SeekTo) {
        self.void();
        self.last_reset = None;
        self.go_to(match to {
            SeekTo::Beginning => Place::Beginning,
            SeekTo::End => Place::End,
            SeekTo::Offset(offset) => Place::at(offset),
            SeekTo::Time(time) => Place::Time { time, end: None },
        });
    }

    pub(super) fn rewind(&mut self, rules: &Rules) {
        self.void();
        self.place = if rules.has_group { Place::Committed } else { self.origin };
    }

    pub fn set_paused(&mut self, paused: bool) {
        // Its buffers are given up, since each pins a whole response.
        if paused && !self.paused && self.position().is_some() {
            self.void();
        }
        self.paused = paused;
    }

    pub(super) fn was_recreated(&self, topic: TopicId) -> bool {
        self.topic.known().zip(topic.known()).is_some_and(|(old, new)| old != new)
    }

    /// Starts over in a new topic of the same name. All of that came after the old position, so even `Latest` reads it.
    /// Committed offsets are not asked for: they are this consumer's own, and may count in the old topic.
    pub(super) fn restart(&mut self, tenure: Tenure, rules: &Rules) {
        let place = match rules.reset_policy {
            ResetPolicy::Earliest | ResetPolicy::Latest => Place::Beginning,
            ResetPolicy::Fail => Place::Nowhere("the topic was deleted and created again"),
        };
        *self =
            Self { stage: self.stage, paused: self.paused, is_reborn: true, ..Self::starting(tenure, place, place) };
    }

    /// Voids everything that is buffered or in flight. Fetching goes on from the position.
    pub(super) fn void(&mut self) {
        self.ticket.serial += 1;
        (self.trouble, self.failure) = (None, None);
        if self.activity != Activity::Waiting {
            self.activity = Activity::Ready;
        }
        if let Some(position) = self.position() {
            self.place = Place::at(position);
        }
    }

    fn go_to(&mut self, place: Place) {
        self.place = place;
        if !self.started {
            self.origin = place;
        }
    }
}
