//! The run loop: feeds the scheduler from the consumer, and minds the clock.

use std::hash::RandomState;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorKind};
use tokio::time::{Instant, Sleep, sleep_until};

use super::board::{Board, BoardState, Life};
use super::custody::{Custody, LAST_COMMIT};
use super::log_faults::{handle_out_of_range, handle_truncation, handle_unreadable};
use super::scheduler::{PATIENCE, Phase};
use super::settings::Order;
use super::work::{Lane, RECORD_OVERHEAD, Work};
use crate::shared::State;
use crate::{Batch, Consumer, Message};

/// How records are given to the handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Portion {
    Record,
    Batch,
}

impl Portion {
    fn overhead(self) -> usize {
        if self == Self::Record { RECORD_OVERHEAD } else { size_of::<Message>() }
    }
}

pub(super) struct Steward<'a> {
    board: &'a Board,
    consumer: &'a mut Consumer,
    portion: Portion,
    order: Order,
    is_exact: bool,
    hasher: RandomState,
    /// The bytes that may be read next.
    room: usize,
    /// The consumer reports an outage again within this time, for as long as it lasts.
    outage_memory: Duration,
    timer: Pin<Box<Sleep>>,
}

enum Outlook {
    Over(Result<(), Error>),
    LookAgain(Option<Instant>),
}

impl<'a> Steward<'a> {
    pub fn new(board: &'a Board, consumer: &'a mut Consumer, portion: Portion, order: Order, is_exact: bool) -> Self {
        let timer = Box::pin(sleep_until(Instant::now()));
        let outage_memory = 2 * consumer.shared.cluster.settings().operation_timeout;
        Self { board, consumer, portion, order, is_exact, hasher: RandomState::new(), room: 0, outage_memory, timer }
    }

    /// Ends when the runner has stopped and drained.
    pub fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        loop {
            let had_room = self.room > 0;
            let read = if had_room {
                self.consumer.reader.poll_batch_of(self.room, self.portion.overhead(), context)
            } else {
                Poll::Pending
            };
            let has_read = read.is_ready();
            match read {
                Poll::Ready(Ok(batch)) => self.admit(batch),
                Poll::Ready(Err(error)) => self.board.update(|board| handle_failure(board, error, self.outage_memory)),
                Poll::Pending => {}
            }
            let alarm = match self.look_around(context) {
                Outlook::Over(outcome) => return Poll::Ready(outcome),
                Outlook::LookAgain(alarm) => alarm,
            };
            if self.room > 0 && (has_read || !had_room) {
                continue;
            }
            let Some(alarm) = alarm else { return Poll::Pending };
            // A timer that is early is left to fire, which spares the timer wheel an update for each look.
            if alarm < self.timer.deadline() || self.timer.is_elapsed() {
                self.timer.as_mut().reset(alarm);
            }
            std::task::ready!(self.timer.as_mut().poll(context));
        }
    }

    fn admit(&mut self, batch: Batch) {
        let now = Instant::now();
        for run in batch.chunk_by(|first, second| first.topic_partition() == second.topic_partition()) {
            // Copied and hashed before the lock is taken, which the workers need.
            let with_lane = |work: Work| (work.lane(self.order, &self.hasher), work);
            let works: Vec<(Option<Lane>, Work)> = match self.portion {
                Portion::Record => Work::for_each_of(run).map(with_lane).collect(),
                Portion::Batch => vec![with_lane(Work::Many(Message::all_detached(run, 1)))],
            };
            self.board.update(|BoardState { scheduler, read_trouble, .. }| {
                *read_trouble = None;
                // What comes for no active track is read again once there is one.
                let id = *scheduler.track_ids.get(run[0].topic_partition())?;
                let track = &scheduler.tracks[&id];
                let is_current = track.phase == Phase::Active && track.tenure == run[0].source().tenure;
                let is_wanted = is_current && track.seek.is_none() && scheduler.stops_at.is_none();
                for (lane, work) in works.into_iter().filter(|_| is_wanted) {
                    let track = scheduler.tracks.get_mut(&id)?;
                    if let Some(end) = track.backlog.first_replacement(&work) {
                        handle_truncation(scheduler, id, end, self.is_exact);
                        return None;
                    }
                    // Reading an earlier owner's range can show that its listed records were compacted away.
                    if track.backlog.first_unread().is_some_and(|unread| unread < work.last().offset()) {
                        scheduler.rouse_committer |= !std::mem::replace(&mut track.is_dirty, true);
                    }
                    track.backlog.admit(work, lane, now);
                }
                scheduler.offer(id);
                Some(())
            });
        }
    }

    fn look_around(&mut self, context: &Context<'_>) -> Outlook {
        let mut state = self.consumer.reader.lock();
        let (outlook, has_changed) = self.board.update(|board| {
            let now = Instant::now();
            // The reader reports failures only while it is read.
            while let Some(error) = state.take_failure() {
                let is_final = error.kind() == ErrorKind::Closed;
                handle_failure(board, error, self.outage_memory);
                if is_final {
                    break;
                }
            }
            let rest_ends = board.scheduler.wake_rested(now);
            let room = board.scheduler.make_room(board.crew.has_idle(), now);
            self.room = if board.scheduler.stops_at.is_some() { 0 } else { room.bytes };
            let mut custody = Custody { board, is_exact: self.is_exact, now, alarm: None, has_changed: false };
            review_partitions(&mut custody, &mut state);
            let Custody { alarm, has_changed, .. } = custody;

            board.scheduler.report_depth();
            if state.joined && matches!(board.life, Life::Starting) {
                board.life = Life::Joined;
            }
            board.steward = Some(context.waker().clone());
            let gives_up_at = board.scheduler.stops_at.map(|deadline| deadline + LAST_COMMIT);
            let alarms = [alarm, rest_ends, gives_up_at, room.is_tight.then(|| now + PATIENCE)];
            (
                ending(board, now)
                    .map_or_else(|| Outlook::LookAgain(alarms.into_iter().flatten().min()), Outlook::Over),
                has_changed,
            )
        });
        state.wait(context.waker());
        drop(state);
        if has_changed {
            self.consumer.shared.update(|_| ());
        }
        outlook
    }
}

fn review_partitions(custody: &mut Custody<'_>, state: &mut State) {
    let scheduler = &mut custody.board.scheduler;
    let lost = scheduler.tracks.iter().filter(|(_, track)| !state.assignment.owns(&track.partition, track.tenure));
    lost.map(|(id, _)| *id).collect::<Vec<_>>().into_iter().for_each(|id| scheduler.forget(id));
    if state.assignment.finish_where(state.commits.latest(), |partition, slot| custody.tend(partition, slot)) {
        state.release_finished();
        custody.has_changed = true;
    }
}

fn handle_failure(board: &mut BoardState, error: Error, outage_memory: Duration) {
    match (error.kind(), error.partition().cloned()) {
        // A consumer that has stopped says so at every look, and halting again would call for another look.
        _ if board.scheduler.halted_by.is_some() => {}
        (ErrorKind::Rebalanced, _) => tracing::debug!(%error, "the group has moved on"),
        (ErrorKind::Unavailable, _) => {
            tracing::warn!(%error, "the runner cannot read");
            board.read_trouble = Some((Instant::now() + outage_memory, error));
        }
        (ErrorKind::OutOfRange, Some(partition)) => handle_out_of_range(&mut board.scheduler, &partition, error),
        (ErrorKind::Corrupt | ErrorKind::Misconfigured, Some(partition)) => {
            handle_unreadable(&mut board.scheduler, &partition, error);
        }
        _ => board.scheduler.halt(error),
    }
}

/// How the run ends, if it is over.
fn ending(board: &BoardState, now: Instant) -> Option<Result<(), Error>> {
    let scheduler = &board.scheduler;
    let is_late = now >= scheduler.stops_at? + LAST_COMMIT;
    match (&scheduler.halted_by, scheduler.tracks.is_empty()) {
        (Some(cause), is_drained) if is_drained || is_late || matches!(board.life, Life::Broken) => {
            Some(Err(cause.clone()))
        }
        (None, true) => Some(Ok(())),
        (None, false) if is_late => {
            let cause = board.commit_trouble.clone().map(|(_, cause)| cause);
            let cause = cause.unwrap_or_else(|| Error::new(ErrorKind::Unavailable, "the cluster has not answered"));
            Some(Err(cause.becomes(
                ErrorKind::Unavailable,
                "the last commit did not finish, so its records may be handled again",
            )))
        }
        _ => None,
    }
}
