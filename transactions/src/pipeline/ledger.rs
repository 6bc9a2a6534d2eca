//! Settling outputs and offsets in one transaction, and what to make of its failure.

use async_trait::async_trait;
use futures::FutureExt;
use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorCode, ErrorKind, TopicPartition};
use semel_consumer::Committed;
use semel_consumer::internal::{Checkpoint, GroupLink, Ledger, Output, Settled, Settlement, Start};
use semel_producer::Delivery;

use crate::{CommitError, Transaction, TransactionalProducer, TransactionalProducerBuilder};

pub(super) struct TransactionLedger {
    builder: TransactionalProducerBuilder,
    /// `None` until it is opened, and again after a fence or an unknown outcome.
    producer: Option<TransactionalProducer>,
    /// Whether a successor would have the same transactional id.
    shares_its_id: bool,
    has_opened: bool,
    /// The size that commit maps may reach, until the cluster has accepted one of that size.
    unproven_map_size: Option<usize>,
}

/// The outputs of one transaction, each record with the index of its output.
#[derive(Default)]
struct Sent {
    deliveries: Vec<(usize, Delivery)>,
    /// Those that the producer itself would not take.
    refused: Vec<(usize, Error)>,
}

impl TransactionLedger {
    pub fn new(builder: TransactionalProducerBuilder, shares_its_id: bool, max_map_size: usize) -> Self {
        Self { builder, producer: None, shares_its_id, has_opened: false, unproven_map_size: Some(max_map_size) }
    }

    async fn begin(&mut self) -> Result<Transaction<'_>, Settled> {
        let unopened = || Settled::Unknown(Error::new(ErrorKind::Closed, "the producer is not initialised"));
        self.producer.as_mut().ok_or_else(unopened)?.begin().await.map_err(|error| match error.kind() {
            ErrorKind::Unavailable => Settled::NotStored(error),
            ErrorKind::Denied | ErrorKind::Misconfigured => Settled::Halt(error),
            _ => Settled::Unknown(error),
        })
    }

    /// Maps grow only when a key is stuck, which would be the worst time to learn that the cluster refuses them.
    async fn prove_map_size(&mut self, checkpoint: &Checkpoint, group: &GroupLink) -> Result<(), Settled> {
        let Some(size) = self.unproven_map_size else { return Ok(()) };
        let mut offsets = group.claim(std::slice::from_ref(checkpoint)).map_err(Settled::NotStored)?;
        offsets.partitions.iter_mut().for_each(|partition| partition.metadata = Some("-".repeat(size)));
        let mut transaction = self.begin().await?;
        let accepted = transaction.send_group_offsets(&offsets).await;
        // It never commits, and the next `begin` sees to an abort that has failed.
        drop(transaction.abort().await);
        accepted.map_err(judge_abort)?;
        self.unproven_map_size = None;
        Ok(())
    }

    async fn commit(&mut self, settlement: &Settlement, group: &GroupLink) -> Result<(), Settled> {
        if let Some(checkpoint) = settlement.checkpoints.first() {
            self.prove_map_size(checkpoint, group).await?;
        }
        let mut transaction = self.begin().await?;
        let sent = Sent::send(&mut transaction, settlement.outputs.iter().enumerate()).await;
        // As late as possible, so that the generation is the latest.
        let offsets = group.claim(&settlement.checkpoints).map_err(Settled::NotStored)?;
        // The commit reports a failure of this step, or of any before it.
        drop(transaction.send_group_offsets(&offsets).await);
        let cause = match transaction.commit().await {
            Ok(()) => return Ok(()),
            Err(CommitError::Aborted(cause)) => cause,
            Err(fenced_or_unknown) => return Err(Settled::Unknown(fenced_or_unknown.into())),
        };
        let rejected = self.find_culprits(&settlement.outputs, sent.rejected()).await?;
        Err(match rejected.iter().find(|(index, _)| settlement.outputs[*index].is_dead_letter) {
            Some((_, error)) => Settled::Halt(error.clone().becomes(ErrorKind::Halted, "a dead letter was rejected")),
            None if rejected.is_empty() => judge_abort(cause),
            None => Settled::Rejected(rejected),
        })
    }

    /// A broker rejects a whole batch for one record, so suspects are tried in halves, in transactions that abort.
    async fn find_culprits(&mut self, outputs: &[Output], suspects: Suspects) -> Result<Vec<(usize, Error)>, Settled> {
        let Suspects { certain: mut culprits, in_company } = suspects;
        let mut parties = vec![in_company];
        while let Some(party) = parties.pop() {
            if party.len() <= 1 {
                culprits.extend(party);
                continue;
            }
            for half in party.chunks(party.len().div_ceil(2)) {
                let mut transaction = self.begin().await?;
                let sent = Sent::send(&mut transaction, half.iter().map(|(index, _)| (*index, &outputs[*index]))).await;
                drop(transaction.flush().await);
                drop(transaction.abort().await);
                parties.push(sent.rejected().in_company);
            }
        }
        Ok(culprits)
    }
}

#[async_trait]
impl Ledger for TransactionLedger {
    const IS_EXACT: bool = true;

    /// Initialising ends any transaction that this id left open, so the offsets that are loaded next are final.
    async fn open(&mut self, group: &GroupLink) -> Result<(), Error> {
        self.producer = None;
        // A zombie that initialised again would fence its successor, which would do the same in turn.
        if std::mem::replace(&mut self.has_opened, true) && self.shares_its_id {
            group.confirm_membership().await?;
        }
        self.producer = Some(self.builder.clone().build().await?);
        Ok(())
    }

    async fn load(&mut self, _: &TopicPartition, committed: Option<&Committed>) -> Result<Start, Error> {
        let remedy = "going on without the commit map would repeat outputs; to accept that, reset the group's offset";
        Start::resuming(committed).map_err(|error| error.becomes(ErrorKind::Halted, remedy))
    }

    async fn settle(&mut self, settlement: &mut Settlement, group: &GroupLink) -> Settled {
        self.commit(settlement, group).await.err().unwrap_or(Settled::Stored)
    }
}

/// Outputs with a record that was rejected for good.
struct Suspects {
    certain: Vec<(usize, Error)>,
    /// These may only have shared a batch with the culprit.
    in_company: Vec<(usize, Error)>,
}

impl Sent {
    async fn send(transaction: &mut Transaction<'_>, outputs: impl Iterator<Item = (usize, &Output)>) -> Self {
        let mut sent = Self::default();
        for (index, output) in outputs {
            for record in &output.records {
                match transaction.send_borrowed(record).await {
                    Ok(delivery) => sent.deliveries.push((index, delivery)),
                    // Going on finds every oversized record at once, though the transaction is lost.
                    Err(error) if error.kind() == ErrorKind::Rejected => sent.refused.push((index, error)),
                    Err(_) => {}
                }
            }
        }
        sent
    }

    /// For after the transaction's end, when every delivery has settled.
    fn rejected(self) -> Suspects {
        let failures =
            self.deliveries.into_iter().filter_map(|(index, delivery)| Some((index, delivery.now_or_never()?.err()?)));
        let (mut certain, mut in_company): (_, Vec<_>) =
            (self.refused, failures.filter(|(_, error)| is_the_records_fault(error)).collect());
        certain.dedup_by_key(|(index, _)| *index);
        in_company.dedup_by_key(|(index, _)| *index);
        Suspects { certain, in_company }
    }
}

fn is_the_records_fault(error: &Error) -> bool {
    let codes = [
        ErrorCode::MESSAGE_TOO_LARGE,
        ErrorCode::RECORD_LIST_TOO_LARGE,
        ErrorCode::INVALID_RECORD,
        ErrorCode::INVALID_TIMESTAMP,
        ErrorCode::INVALID_TOPIC_EXCEPTION,
    ];
    // Records that were merely discarded with the transaction carry the same code, under another kind.
    matches!(error.kind(), ErrorKind::Rejected | ErrorKind::Misconfigured)
        && error.code().is_some_and(|code| codes.contains(&code))
}

/// Whether a transaction that was aborted is worth another try.
fn judge_abort(cause: Error) -> Settled {
    match cause.code() {
        Some(ErrorCode::OFFSET_METADATA_TOO_LARGE) => Settled::Halt(cause.becomes(
            ErrorKind::Misconfigured,
            "the cluster refuses commit maps of max_commit_map_size; lower that to its offset.metadata.max.bytes",
        )),
        Some(ErrorCode::FENCED_INSTANCE_ID) => {
            Settled::Halt(cause.becomes(ErrorKind::Fenced, "another instance has this one's id"))
        }
        _ => match cause.root_kind() {
            kind @ (ErrorKind::Denied | ErrorKind::Misconfigured) => {
                Settled::Halt(cause.becomes(kind, "the pipeline cannot commit"))
            }
            _ => Settled::NotStored(cause),
        },
    }
}
