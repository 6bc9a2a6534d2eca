//! The transaction of one message or one batch: its receipts, and the handler's effects.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use semel_client::internal::Environment;
use semel_client::{Error, TopicPartition};
use semel_consumer::{Batch, Failure, Message, RunnerHandle};
use semel_runner::FailureKind;
use semel_runner::internal::{halt_runner, in_handler_time, retry_uncounted};
use tokio::sync::Notify;
use tokio::time::Instant;

use super::halt::Halt;
use super::log_check::LogWatch;
use super::origin::{Original, find_original};
use super::receipts::{OnConflict, Receipts};
use super::standing::{Signing, Standing, sign_for};
use crate::error::is_final;
use crate::sql::{Dialect, Purpose, Session, Sql};

const SWALLOWED: &str = "the handler returned Ok, but its transaction had failed or ended; pass SQL errors on with `?`";

/// Takes one or more messages, and the driver's transaction.
pub(super) type Handler =
    Box<dyn for<'a> Fn(Vec<Message>, &'a mut (dyn Any + Send)) -> BoxFuture<'a, Result<(), Failure>> + Send + Sync>;

type Receiving = BoxFuture<'static, Result<(), Failure>>;

pub(super) struct Reception {
    pub receipts: Arc<Receipts>,
    pub log_watch: Arc<LogWatch>,
    pub runner: RunnerHandle,
    pub handler: Handler,
    pub handler_timeout: Option<Duration>,
    pub environment: Environment,
    pub deduplicates: bool,
    pub doorbells: Vec<Arc<Notify>>,
}

impl Reception {
    /// The runner's handler.
    pub fn of_messages(self: Arc<Self>) -> impl Fn(Message) -> Receiving {
        move |message| Box::pin(self.clone().receive(vec![message]))
    }

    pub fn of_batches(self: Arc<Self>) -> impl Fn(Batch) -> Receiving {
        move |batch| Box::pin(self.clone().receive(batch.into_iter().collect()))
    }

    /// Takes at least one message. They are of one partition, and in its order.
    async fn receive(self: Arc<Self>, messages: Vec<Message>) -> Result<(), Failure> {
        let (receipts, last) = (&self.receipts, &messages[messages.len() - 1]);
        let partition = last.topic_partition().clone();
        let checked = self.log_watch.check_before(&partition, last.offset().0).await;
        if let Some(halt) = checked.map_err(|error| self.own_failure(error))? {
            return Err(self.halt(halt.error(receipts, &partition)));
        }
        let unfinished = receipts.earlier.pass_over(receipts, &partition, messages).await;
        let messages = unfinished.map_err(|error| self.own_failure(error))?;
        if messages.is_empty() {
            return Ok(());
        }
        let mut originals = Vec::new();
        for message in &messages {
            let original = find_original(message, receipts, &self.log_watch.logs).await;
            originals.push(original.map_err(|error| self.own_failure(error))?);
        }
        self.transact(&partition, messages, &originals).await
    }

    async fn transact(
        &self,
        partition: &TopicPartition,
        messages: Vec<Message>,
        originals: &[Original],
    ) -> Result<(), Failure> {
        let (receipts, attempt) = (&self.receipts, (self.environment.random() >> 1).cast_signed());
        let (mut session, standings) =
            self.begin(&messages, originals, attempt).await.map_err(|error| self.own_failure(error))?;

        let began = Instant::now();
        let offsets = Vec::from_iter(messages.iter().map(|message| message.offset().0));
        let (mut new, mut is_worth_committing) = (Vec::new(), false);
        for (message, standing) in messages.into_iter().zip(standings) {
            is_worth_committing |= standing != Standing::Handled;
            let failure = match standing {
                Standing::New => {
                    new.push(message);
                    continue;
                }
                Standing::Handled | Standing::Repeat => continue,
                Standing::Replacement => {
                    receipts.in_time(session.rollback()).await.map_err(retry_uncounted)?;
                    return Err(self.halt_at_replacement(partition, message.offset().0).await);
                }
                Standing::Undecided(cause) => retry_uncounted(cause),
                // A copy is neither dropped nor applied on a guess. Its own letter's copy is applied.
                Standing::DoubtfulCopy(original) => Failure::permanent(format!(
                    "this is a redriven copy of offset {original}, which was probably applied after a restore or a rewind, \
                     and which the log no longer has; only if it was not applied, redrive this copy's own dead letter"
                )),
            };
            return Err(self.roll_back(session, failure, began).await);
        }
        // A rollback would wait for the statement that ran out of time, so then the transaction is dropped.
        if !new.is_empty()
            && let Err(failure) = in_handler_time(self.handler_timeout, self.apply(new, session.sql(), attempt)).await?
        {
            return Err(self.roll_back(session, failure, began).await);
        }
        if is_worth_committing {
            // A refusal, as for a deferred constraint, is the handler's doing.
            let committed = receipts.in_time(session.try_commit()).await;
            committed.map_err(|error| if is_final(&error) { error.into() } else { retry_uncounted(error) })?;
            self.doorbells.iter().for_each(|doorbell| doorbell.notify_one());
        } else {
            receipts.in_time(session.rollback()).await.map_err(retry_uncounted)?;
        }
        receipts.witness.lock().note_receipts(partition, offsets);
        Ok(())
    }

    /// Begins a transaction, and writes the receipts.
    async fn begin(
        &self,
        messages: &[Message],
        originals: &[Original],
        attempt: i64,
    ) -> Result<(Session, Vec<Standing>), Error> {
        let receipts = &self.receipts;
        let is_worth_a_try = messages.len() > 1 && receipts.pool.dialect() == Dialect::Postgres;
        let on_conflict = if is_worth_a_try { OnConflict::Fail } else { OnConflict::Skip };
        let mut signing = Signing { attempt, on_conflict, deduplicates: self.deduplicates };
        loop {
            let mut session =
                receipts.in_time(receipts.pool.try_begin(Purpose::Handler(receipts.idle_timeout))).await?;
            match receipts.in_time(sign_for(receipts, session.sql(), messages, originals, signing)).await {
                // A conflict is rare: the receipts that were there at the load have been passed over.
                Err(_) if signing.on_conflict == OnConflict::Fail => {
                    receipts.in_time(session.rollback()).await?;
                    signing.on_conflict = OnConflict::Skip;
                }
                standings => return Ok((session, standings?)),
            }
        }
    }

    async fn apply(&self, messages: Vec<Message>, sql: &mut dyn Sql, attempt: i64) -> Result<(), Failure> {
        let (receipts, partition, offset) =
            (&self.receipts, messages[0].topic_partition().clone(), messages[0].offset());
        receipts.in_time(sql.refuse_commits(true)).await.map_err(|error| self.own_failure(error))?;
        let handled = (self.handler)(messages, sql.as_any()).await;
        receipts.in_time(sql.refuse_commits(false)).await.map_err(retry_uncounted)?;
        handled?;
        // After an error that the handler swallowed, PostgreSQL would turn the commit into a silent rollback.
        let stored = receipts.in_time(receipts.attempt_of(sql, &partition, offset.0)).await?;
        if stored == Some(attempt) { Ok(()) } else { Err(SWALLOWED.into()) }
    }

    /// A failure is not counted if the database is lost or out of service, or sound records would become dead letters.
    async fn roll_back(&self, session: Session, failure: Failure, began: Instant) -> Failure {
        let is_lost = self.receipts.in_time(session.rollback()).await.is_err();
        let (took, limit) = (began.elapsed(), self.receipts.idle_timeout);
        if is_lost && took >= limit {
            return retry_uncounted(format!(
                "the database has ended the transaction after {took:.1?}, perhaps for its idle_timeout of {limit:?}: {failure}"
            ));
        }
        let is_out_of_service =
            failure.kind() == FailureKind::Transient && self.receipts.pool.is_outage(failure.cause());
        if is_lost || is_out_of_service { retry_uncounted(failure) } else { failure }
    }

    /// For a failure of the inbox's own statements, which says nothing about the record.
    fn own_failure(&self, error: Error) -> Failure {
        if is_final(&error) { self.halt(error) } else { retry_uncounted(error) }
    }

    async fn halt_at_replacement(&self, partition: &TopicPartition, offset: i64) -> Failure {
        match self.log_watch.check(partition).await {
            Ok(halt) => self.halt(halt.unwrap_or(Halt::Overwritten { offset }).error(&self.receipts, partition)),
            Err(error) => retry_uncounted(error),
        }
    }

    /// The record stays unfinished, and comes no nearer to a dead letter.
    fn halt(&self, cause: Error) -> Failure {
        halt_runner(&self.runner, cause.clone());
        retry_uncounted(cause)
    }
}
