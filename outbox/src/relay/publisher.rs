//! The relay's side of Kafka.

use std::collections::{BTreeMap, BTreeSet};
use std::slice;
use std::sync::Arc;
use std::time::Duration;

use semel_client::internal::{AutoCreate, Cluster, ErrorExt, cluster};
use semel_client::{Client, Error, ErrorCode, ErrorKind, NewTopic, Offset, TopicPartition};
use semel_consumer::internal::{GroupOffsets, read_stable};
use semel_transactions::internal::{Sent, send_group_offsets};
use semel_transactions::{CommitError, TransactionalProducer};
use tokio::time::{Instant, sleep, timeout};

use super::Relay;
use crate::store::{Checkpoint, Interruption, Row};

/// How long a topic may be unknown before its rows are parked. One that is being created shows up sooner.
const TOPIC_GRACE: Duration = Duration::from_secs(3);
/// How long rows are parked on the strength of one lookup.
const VERDICT_LASTS: Duration = Duration::from_secs(10);

/// Finds or creates the topic. Without it, every checkpoint would read as absent.
pub(super) async fn ensure_checkpoint_topic(client: &Client, topic: &str) -> Result<(), Error> {
    let (cluster, name) = (cluster(client), Arc::from(topic));
    let deadline = cluster.deadline();
    let attempt = || async {
        match cluster.topic(&name, AutoCreate::No, deadline).await {
            Err(error) if error.code() == Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => {
                match client.admin().create_topic(NewTopic::new(topic).partitions(1)).await {
                    Err(refusal) if refusal.code() != Some(ErrorCode::TOPIC_ALREADY_EXISTS) => Err(refusal),
                    _ => Err(error),
                }
            }
            found => found.map(drop),
        }
    };
    let task = format!("find or create the relay's checkpoint topic {topic:?}, which you may create yourself");
    cluster.persist(task, deadline, attempt).await.map_err(|error| match error.kind() {
        ErrorKind::Rejected => Error::new(ErrorKind::Misconfigured, error.to_string()),
        _ => error,
    })
}

pub(super) struct Publisher {
    cluster: Cluster,
    producer: TransactionalProducer,
    /// A group without members. The checkpoint is the metadata of its offset in an empty topic.
    group: String,
    partition: TopicPartition,
    /// After this long the cluster has aborted the transaction, and another replica might do better.
    patience: Duration,
}

impl Publisher {
    pub async fn fence_predecessor(relay: &Relay, relay_id: &str) -> Result<Self, Error> {
        let (client, settings) = (&relay.client, &relay.settings);
        ensure_checkpoint_topic(client, &settings.checkpoint_topic()).await?;
        let group = format!("{}{relay_id}", settings.prefix);
        let builder = TransactionalProducer::builder(client, &group).transaction_timeout(settings.transaction_timeout);
        Ok(Self {
            producer: builder.producer(|_| settings.producer.clone()).build().await?,
            cluster: cluster(client).clone(),
            group,
            partition: TopicPartition::new(settings.checkpoint_topic(), 0),
            patience: settings.transaction_timeout + settings.lease,
        })
    }

    pub async fn read_checkpoint(&mut self) -> Result<Option<String>, Error> {
        let committed = match read_stable(&self.cluster, &self.group, &self.partition).await {
            Err(error) if error.code() == Some(ErrorCode::UNSTABLE_OFFSET_COMMIT) => {
                self.abort_stray_checkpoint().await?;
                read_stable(&self.cluster, &self.group, &self.partition).await?
            }
            read => read?,
        };
        Ok(committed.map(|committed| committed.metadata().to_owned()))
    }

    /// A broker that does not verify writes accepts a predecessor's checkpoint after its transaction has ended. It then
    /// stays pending until this producer id gets a marker there.
    async fn abort_stray_checkpoint(&mut self) -> Result<(), Error> {
        let offsets = GroupOffsets::of_outsider(&self.group, &self.partition, Offset(0), String::new());
        let mut transaction = self.producer.begin().await?;
        send_group_offsets(&mut transaction, &offsets).await?;
        transaction.abort().await
    }

    /// Commits the rows and the checkpoint in one transaction.
    pub async fn publish(&mut self, rows: &[Row], checkpoint: Checkpoint) -> Result<(), Interruption> {
        let (patience, records) = (self.patience, |index: usize| slice::from_ref(&rows[index].record));
        let offsets = GroupOffsets::of_outsider(&self.group, &self.partition, Offset(0), checkpoint.to_string());
        let attempt = async {
            let mut transaction = self.producer.begin().await?;
            // First, because a coordinator that is still finishing the last transaction refuses this at once, while a
            // leader would hold the rows for 20 ms.
            send_group_offsets(&mut transaction, &offsets).await?;
            let sent = Sent::send(&mut transaction, 0..rows.len(), records).await;
            Ok::<_, Error>((transaction.commit().await, sent))
        };
        let late = |_| Error::new(ErrorKind::Unavailable, format!("Kafka did not commit a batch in {patience:?}"));
        let (cause, sent) = match timeout(patience, attempt).await.map_err(late)?? {
            (Ok(()), _) => return Ok(()),
            (Err(CommitError::Aborted(cause)), sent) => (cause, sent),
            (Err(error), _) => return Err(Error::from(error).into()),
        };
        let culprits = sent.find_culprits(&mut self.producer, records).await?;
        let parkings: Vec<_> =
            culprits.iter().map(|(index, error)| rows[*index].parking(Some(error.to_string()))).collect();
        Err(if parkings.is_empty() { cause.into() } else { Interruption::Rejected(parkings) })
    }
}

/// Which topics can be written to. A producer would wait for a missing one, and hold up every other topic's rows.
#[derive(Default)]
pub(super) struct TopicVetting {
    usable: BTreeSet<String>,
    unusable: BTreeMap<String, Verdict>,
}

struct Verdict {
    reason: String,
    expires: Instant,
    /// A release makes it void, since the operator has probably just created the topic.
    revision: i64,
}

impl TopicVetting {
    /// For after a failure, whose cause may be a deleted topic.
    pub fn doubt_all(&mut self) {
        self.usable.clear();
    }

    pub fn unusable(&self, revision: i64) -> BTreeMap<String, String> {
        let standing = self
            .unusable
            .iter()
            .filter(|(_, verdict)| verdict.revision == revision && Instant::now() < verdict.expires);
        standing.map(|(topic, verdict)| (topic.clone(), verdict.reason.clone())).collect()
    }

    pub async fn vet(&mut self, cluster: &Cluster, rows: &[Row], revision: i64) -> Result<(), Interruption> {
        let topics = rows
            .chunk_by(|first, second| first.record.topic() == second.record.topic())
            .map(|run| run[0].record.topic());
        let unknown: BTreeSet<_> = topics.filter(|topic| !self.usable.contains(*topic)).collect();
        self.unusable.retain(|_, verdict| verdict.revision == revision);
        let mut pending: Vec<Arc<str>> = unknown.iter().copied().map(Arc::from).collect();
        let (grace_ends, mut backoff, mut reasons) = (Instant::now() + TOPIC_GRACE, cluster.backoff(), BTreeMap::new());
        while !pending.is_empty() {
            let deadline = cluster.deadline();
            let ask = || cluster.metadata(&pending, AutoCreate::Yes, deadline);
            let found = cluster.persist("look up the topics of a batch", deadline, ask).await?;
            for (topic, found) in std::mem::take(&mut pending).into_iter().zip(found) {
                let is_missing = |error: &Error| error.code() == Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
                match found {
                    Err(error)
                        if is_missing(&error)
                            && Instant::now() < grace_ends
                            && !self.unusable.contains_key(&*topic) =>
                    {
                        pending.push(topic);
                    }
                    Err(error) if is_missing(&error) || error.kind() != ErrorKind::Unavailable => {
                        reasons.insert(topic, error.to_string());
                    }
                    // Any other trouble is the producer's to wait out.
                    _ => {
                        self.unusable.remove(&*topic);
                        self.usable.insert(topic.to_string());
                    }
                }
            }
            if !pending.is_empty() {
                sleep(backoff.next_pause()).await;
            }
        }
        if reasons.is_empty() {
            return Ok(());
        }
        let (now, expires) = (Instant::now(), Instant::now() + VERDICT_LASTS);
        self.unusable.retain(|_, verdict| now < verdict.expires + VERDICT_LASTS);
        self.unusable.extend(
            reasons
                .iter()
                .map(|(topic, reason)| (topic.to_string(), Verdict { reason: reason.clone(), expires, revision })),
        );
        let parking = |row: &Row| Some(row.parking(Some(reasons.get(row.record.topic())?.clone())));
        Err(Interruption::Rejected(rows.iter().filter_map(parking).collect()))
    }
}
