//! Whether a partition's floor and receipts still count in its log.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use semel_client::internal::ErrorExt;
use semel_client::{Error, ErrorKind, TopicPartition};
use semel_protocol::LeaderEpoch;
use tokio::time::{Instant, timeout};

use super::halt::Halt;
use super::log::{EpochEnd, Log, Logs};
use super::receipts::Receipts;
use super::stored::{Span, Stored};

/// How long a check of a topic without an id covers the records that its log had then.
const CHECK_LASTS: Duration = Duration::from_secs(1);
const EXPLAIN_WITHIN: Duration = Duration::from_secs(5);

/// Gives the halt that is due if `log` is not the one in which `stored` was finished.
pub(super) async fn check_log(log: &Log, stored: &Stored) -> Result<Option<Halt>, Error> {
    if !stored.has_progress() {
        return Ok(None);
    }
    let is_same_cluster = is_same(stored.floor.cluster_id.as_deref(), log.cluster_id());
    let is_same_topic = is_same(stored.floor.topic_id.as_deref(), log.topic_id().as_deref());
    let other_topic = if is_same_cluster == Some(true) { Halt::Recreated } else { Halt::RecreatedOrMirror };
    if is_same_cluster == Some(false) {
        return Ok(Some(Halt::Mirror));
    }
    if is_same_topic == Some(false) {
        return Ok(Some(other_topic));
    }
    match check_epochs(log, stored).await? {
        Epochs::Intact => {}
        Epochs::Truncated(halt) => return Ok(Some(halt)),
        Epochs::Fallen(epoch) if is_same_topic.is_none() && log.has_fallen_below(epoch).await? => {
            return Ok(Some(other_topic));
        }
        Epochs::Fallen(_) => {
            let message = "the leader has an earlier epoch than records that the inbox has applied";
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
    }
    let Some(sample) = stored.sample().filter(|_| is_same_topic.is_none()) else { return Ok(None) };
    let is_other = match log.record_at(sample.offset).await? {
        Some(record) => record.timestamp != sample.timestamp,
        // Retention and compaction remove records too, but never move the end back.
        None => log.end().await? <= sample.offset,
    };
    // An election since the epochs were checked looks the same.
    Ok(match is_other {
        true if let Epochs::Truncated(halt) = check_epochs(log, stored).await? => Some(halt),
        true => Some(other_topic),
        false => None,
    })
}

/// Two missing ids are not equal ids.
fn is_same(stored: Option<&str>, now: Option<&str>) -> Option<bool> {
    Some(stored? == now?)
}

enum Epochs {
    Intact,
    Truncated(Halt),
    /// The leader has yet to reach an epoch that is stored.
    Fallen(LeaderEpoch),
}

async fn check_epochs(log: &Log, stored: &Stored) -> Result<Epochs, Error> {
    let spans = stored.all_spans();
    if spans.is_empty() || !log.keeps_epochs().await? {
        return Ok(Epochs::Intact);
    }
    let (mut ends, mut lost) = (BTreeMap::new(), Vec::new());
    for span in spans {
        let end = match ends.get(&span.epoch) {
            Some(end) => *end,
            None => log.end_of(span.epoch).await?,
        };
        ends.insert(span.epoch, end);
        match end {
            // A leader loses nothing that it wrote in its own epoch, so this is no truncation.
            Some(end) if end.offset < span.end && is_current(log, span.epoch).await? => {}
            Some(end) => lost.extend(divergence(log, span, end).await?.map(|offset| (offset, span.epoch))),
            None if span.epoch > log.epoch => return Ok(Epochs::Fallen(span.epoch)),
            None => {}
        }
    }
    let Some((mut end, _)) = lost.iter().copied().min() else { return Ok(Epochs::Intact) };
    let last_lost_epoch = lost.iter().map(|(_, epoch)| *epoch).fold(lost[0].1, Ord::max);
    // The floor has passed records that replaced unfinished ones.
    if stored.floor.last.is_some_and(|last| last.epoch > last_lost_epoch) {
        end = end.max(stored.floor.offset.unwrap_or(end));
    }
    Ok(Epochs::Truncated(Halt::Truncated { end, last_lost_epoch }))
}

/// Whether no later epoch has begun, by the leader's own word.
async fn is_current(log: &Log, epoch: LeaderEpoch) -> Result<bool, Error> {
    Ok(log.end_of(LeaderEpoch(epoch.0.saturating_add(1))).await?.is_none())
}

/// The first offset of `span` that the log has lost.
async fn divergence(log: &Log, span: Span, end: EpochEnd) -> Result<Option<i64>, Error> {
    // The log lacks the epoch altogether. Either an earlier epoch's records stand there, or compaction has removed all.
    if let Some(first) = span.first.filter(|first| end.epoch < span.epoch && *first < end.offset)
        && (end.offset < span.end || log.record_at(first).await?.is_some_and(|it| it.leader_epoch != span.epoch))
    {
        return Ok(Some(first));
    }
    Ok((end.offset < span.end).then_some(end.offset))
}

/// Checks logs while the inbox runs. Without a topic id, its consumer would read on in a topic that was created again.
pub(super) struct LogWatch {
    receipts: Arc<Receipts>,
    pub logs: Logs,
    /// The partitions that have no topic id. Their handlers take turns, so that one check serves them all.
    without_id: Mutex<BTreeMap<TopicPartition, Arc<tokio::sync::Mutex<Option<Checked>>>>>,
}

struct Checked {
    log: Log,
    end: i64,
    at: Instant,
}

impl LogWatch {
    pub fn new(receipts: Arc<Receipts>, logs: Logs) -> Self {
        Self { receipts, logs, without_id: Mutex::default() }
    }

    pub fn note_load(&self, log: &Log) {
        match log.topic_id() {
            Some(_) => self.without_id.lock().remove(&log.partition),
            None => self.without_id.lock().insert(log.partition.clone(), Arc::default()),
        };
    }

    pub async fn check(&self, partition: &TopicPartition) -> Result<Option<Halt>, Error> {
        let log = self.logs.find(partition).await?;
        check_log(&log, &Stored::read(&self.receipts, partition).await?).await
    }

    /// Gives the halt that a restart would find in the partition, if there is one. The runner knows only what it has
    /// read, and can take a new topic for a short log.
    pub async fn explain(&self, error: Error) -> Error {
        let Some(partition) = error.partition().filter(|_| error.kind() == ErrorKind::Halted) else { return error };
        let find = async {
            let (log, stored) = (self.logs.find(partition).await?, Stored::read(&self.receipts, partition).await?);
            match (check_log(&log, &stored).await?, stored.floor.offset) {
                (None, Some(floor)) if error.root_kind() == ErrorKind::OutOfRange => {
                    Ok(Halt::outside_log(floor, log.start().await?, log.end().await?))
                }
                (halt, _) => Ok::<_, Error>(halt),
            }
        };
        match timeout(EXPLAIN_WITHIN, find).await {
            Ok(Ok(Some(halt))) => halt.error(&self.receipts, partition),
            _ => error,
        }
    }

    /// Checks a topic without an id before the record at `offset` is applied, unless a recent check covers that.
    pub async fn check_before(&self, partition: &TopicPartition, offset: i64) -> Result<Option<Halt>, Error> {
        let Some(turn) = self.without_id.lock().get(partition).cloned() else { return Ok(None) };
        let mut checked = turn.lock().await;
        if checked.as_ref().is_some_and(|checked| offset < checked.end && checked.at.elapsed() < CHECK_LASTS) {
            return Ok(None);
        }
        // After a failure, the leader is looked up again.
        let log = match checked.take() {
            Some(checked) => checked.log,
            None => self.logs.find(partition).await?,
        };
        let end = log.end().await?;
        let halt = check_log(&log, &Stored::read(&self.receipts, partition).await?).await?;
        *checked = halt.is_none().then(|| Checked { log, end, at: Instant::now() });
        Ok(halt)
    }
}
