//! One assigned partition: where it is, and what it needs next.

mod meters;
mod needs;
mod trail;

use semel_client::internal::{ErrorExt, Meter};
use semel_client::{Error, ErrorKind, Offset, Timestamp, TopicPartition};
use semel_protocol::{LeaderEpoch, TopicId};
use tokio::time::Instant;

use self::meters::Meters;
pub(crate) use self::needs::{Answer, Listing, Need, Stop};
use self::trail::Trail;
pub(crate) use self::trail::{EpochEnd, EpochStart};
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
    trail: Trail,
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
    /// Whether a position that is out of the log's range is an error, whatever the reset policy.
    forbids_reset: bool,
    /// From its first answer on.
    pub(super) meters: Option<Meters>,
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
            trail: Trail::NONE,
            origin,
            started: false,
            last_reset: None,
            topic: TopicId::NONE,
            lookup: None,
            is_reborn: false,
            forbids_reset: false,
            meters: None,
        }
    }

    pub fn start_metering(&mut self, meter: &Meter, partition: &TopicPartition) {
        self.meters.get_or_insert_with(|| Meters::new(meter, partition));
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
        (self.paused, self.forbids_reset, self.trail) = (true, false, Trail::NONE);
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

    /// A leader epoch that lasts until `offset` at least, going by what was fetched.
    pub fn epoch_before(&self, offset: Offset) -> LeaderEpoch {
        self.trail.epoch_before(offset)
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
            Place::At { ahead, .. } => {
                let from = ahead.filter(|_| !self.paused && self.stage == Stage::Held)?;
                Some(Need::Records(from, self.trail.epoch_before(from)))
            }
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
                let epoch = committed.as_ref().map_or(LeaderEpoch::NONE, Committed::leader_epoch);
                self.found(committed.as_ref().map(Committed::offset), epoch, since);
                self.lookup = Some(committed);
            }
            Answer::Found(offset, epoch) => self.found(offset, epoch, since),
            Answer::Fetched { topic, next, epochs, end } => {
                if let Some((meters, position)) =
                    self.position().and_then(|position| Some((self.meters.as_mut()?, position)))
                {
                    meters.note_progress(position, end);
                }
                self.trail.extend(epochs);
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

    fn found(&mut self, offset: Option<Offset>, epoch: LeaderEpoch, since: Instant) {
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
        self.trail = Trail::inheriting(epoch);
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
            self.meters.iter_mut().for_each(|meters| meters.note_progress(to, None));
        }
        self.started |= handed_out;
    }

    /// Acts on a stop that the reader has come to.
    pub(super) fn stop(&mut self, stop: Stop, rules: &Rules, now: Instant) {
        self.void();
        let Some(position) = self.position() else { return };
        match (stop, if self.forbids_reset { ResetPolicy::Fail } else { rules.reset_policy }) {
            (Stop::Unreadable(error), _) => self.rest(error, now),
            // A runner acts on its position going back. It would take an error for retention's doing, and seek onwards.
            (Stop::Diverged(end), ResetPolicy::Fail)
                if !self.forbids_reset && self.trail.divergence(end) < position =>
            {
                let offset = self.trail.divergence(end);
                let message = format!(
                    "the log was truncated to offset {offset} after it had been read up to offset {position}, and \
                     the reset policy is Fail; seek to offset {offset} to read what has taken its place"
                );
                self.rest(Error::new(ErrorKind::OutOfRange, message), now);
            }
            (Stop::Diverged(end), _) => self.follow_log(position, end),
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

    /// Goes back to where the leader's log parts from the one that was read, if that is before `position`.
    fn follow_log(&mut self, position: Offset, end: EpochEnd) {
        let (refused, offset) = (self.trail.epoch_before(position), self.trail.divergence(end).min(position));
        self.trail.cut(offset, end);
        if (offset, self.trail.epoch_before(offset)) == (position, refused) {
            // The answer names no difference, and asking the same again would go on for ever.
            self.trail = Trail::NONE;
        }
        self.place = Place::at(offset);
        self.last_reset = self.last_reset.map(|reset| reset.min(offset));
        if let Place::At { position: origin, .. } = self.origin {
            self.origin = Place::at(origin.min(offset));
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

    /// Seeks, and has the leader check that its log still has `epoch` up to there.
    pub fn seek_in_epoch(&mut self, offset: Offset, epoch: LeaderEpoch) {
        self.seek(SeekTo::Offset(offset));
        self.trail = Trail::inheriting(epoch);
    }

    pub(super) fn rewind(&mut self, rules: &Rules) {
        self.void();
        self.place = if rules.has_group { Place::Committed } else { self.origin };
        self.trail = Trail::NONE;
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
        (self.place, self.trail) = (place, Trail::NONE);
        if !self.started {
            self.origin = place;
        }
    }
}
