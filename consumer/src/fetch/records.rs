//! One Fetch request, from its partitions to their answers.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use semel_client::internal::{Address, Cluster, ErrorExt, Link, Terms, millis};
use semel_client::{BrokerId, Error, ErrorCode, ErrorKind, Offset};
use semel_protocol::batch::Batch;
use semel_protocol::messages::{FetchPartition, FetchRequest, FetchResponse, FetchTopic, PartitionData};

use super::Answers;
use super::piece::{Delivery, Piece, stuck};
use super::routes::Route;
use crate::Isolation;
use crate::assignment::{Answer, Ask, Stop};
use crate::budget::Charge;

/// The most that one partition contributes to a response, unless its first batch is larger.
pub(super) const PARTITION_BYTES: usize = 1 << 20;
const LAST_VERSION_WITH_NAMES: i16 = 12;

pub(super) struct Wanted {
    pub ask: Ask,
    pub route: Route,
    pub from: Offset,
}

pub(super) struct Fetch {
    pub broker: BrokerId,
    /// The broker fills its response in this order.
    pub wanted: Vec<Wanted>,
    pub isolation: Isolation,
    pub max_wait: Duration,
    pub max_bytes: usize,
    pub charge: Charge,
}

impl Fetch {
    pub async fn run(self, cluster: &Cluster, link: Link) -> (Answers, Delivery) {
        let (mut answers, mut pieces, mut size) = (Vec::with_capacity(self.wanted.len()), VecDeque::new(), 0);
        let response = self.exchange(cluster, &link).await;
        let Self { broker, wanted, isolation, mut charge, .. } = self;
        match response {
            Err(error) => answers.extend(wanted.into_iter().map(|each| (each.ask, Answer::Failed(error.clone())))),
            Ok((response, address)) => {
                for (data, wanted) in pair(response, &wanted).into_iter().zip(wanted) {
                    let records = data.records.as_ref().map_or(0, |records| records.len());
                    let first_with_records = size == 0 && records > 0;
                    size += records;
                    let answer = match sort(&wanted, data, isolation, first_with_records) {
                        Err(error) => Answer::Failed(error.on(&address)),
                        Ok(piece) => {
                            let next = piece.stop.is_none().then_some(piece.end);
                            size += piece.batches.capacity() * size_of::<Batch>();
                            pieces.extend(Some(piece).filter(|piece| !piece.is_idle()));
                            Answer::Fetched { topic: wanted.route.topic, next }
                        }
                    };
                    answers.push((wanted.ask, answer));
                }
            }
        }
        charge.resize(size);
        (answers, Delivery { broker, pieces, _charge: charge })
    }

    async fn exchange(&self, cluster: &Cluster, link: &Link) -> Result<(FetchResponse, Address), Error> {
        // By id where possible: a fetch by name would read on in a topic that has been created again.
        let has_ids = self.wanted.iter().all(|wanted| wanted.route.topic.known().is_some());
        let versions = 0..=if has_ids { i16::MAX } else { LAST_VERSION_WITH_NAMES };
        let deadline = cluster.deadline();
        let terms = Terms::until(deadline + self.max_wait).versions(versions).held_for(self.max_wait);
        let connection = link.connection(deadline).await?;
        let response = connection.call(&self.request(), terms).await?;
        Error::check(response.error_code).map_err(|error| error.on(connection.address()))?;
        Ok((response, connection.address().clone()))
    }

    fn request(&self) -> FetchRequest {
        let bytes = |bytes: usize| i32::try_from(bytes).unwrap_or(i32::MAX);
        let partition = |wanted: &Wanted| FetchPartition {
            partition: wanted.ask.partition.partition(),
            current_leader_epoch: wanted.route.leader_epoch,
            fetch_offset: wanted.from,
            partition_max_bytes: bytes(self.max_bytes.min(PARTITION_BYTES)),
            ..Default::default()
        };
        // A topic is listed again for each run of its partitions, which keeps their order.
        let runs = self.wanted.chunk_by(|first, second| first.ask.partition.topic() == second.ask.partition.topic());
        let topics = runs.map(|run| FetchTopic {
            topic: run[0].ask.partition.topic().to_owned(),
            topic_id: run[0].route.topic,
            partitions: run.iter().map(partition).collect(),
        });
        FetchRequest {
            max_wait_ms: millis(self.max_wait),
            min_bytes: 1,
            max_bytes: bytes(self.max_bytes),
            isolation_level: self.isolation.level(),
            topics: topics.collect(),
            ..Default::default()
        }
    }
}

/// The data for each of `wanted`, in their order. It is empty for those that a throttled response leaves out.
fn pair(response: FetchResponse, wanted: &[Wanted]) -> Vec<PartitionData> {
    let names: BTreeMap<_, _> =
        wanted.iter().map(|wanted| (wanted.route.topic, wanted.ask.partition.topic())).collect();
    let keys = wanted.iter().map(|wanted| (wanted.ask.partition.topic(), wanted.ask.partition.partition()));
    let places: BTreeMap<_, usize> = keys.zip(0..).collect();
    let mut paired = vec![PartitionData::default(); wanted.len()];
    for topic in response.responses {
        let name = topic.topic_id.known().and_then(|id| names.get(&id).copied()).unwrap_or(&topic.topic);
        for data in topic.partitions {
            if let Some(&place) = places.get(&(name, data.partition_index)) {
                paired[place] = data;
            }
        }
    }
    paired
}

fn sort(wanted: &Wanted, data: PartitionData, isolation: Isolation, first_with_records: bool) -> Result<Piece, Error> {
    let (ask, from) = (wanted.ask.clone(), wanted.from);
    let corrupt = |batch: &[u8], cause| Some(Stop::Unreadable(stuck(ErrorKind::Corrupt, from, batch, cause)));
    match data.error_code {
        ErrorCode::OFFSET_OUT_OF_RANGE => return Ok(Piece::empty(ask, from, Some(Stop::OutOfRange))),
        ErrorCode::CORRUPT_MESSAGE => {
            return Ok(Piece::empty(ask, from, corrupt(&[], "the broker found its log corrupt (CORRUPT_MESSAGE)")));
        }
        code => Error::check(code)?,
    }
    let records = data.records.unwrap_or_default();
    let aborted = data.aborted_transactions.filter(|_| isolation == Isolation::ReadCommitted);
    let mut piece = Piece::sort(ask, from, &records, aborted.unwrap_or_default());
    // A broker sends the first batch of a response whole, whatever its size. Asking again would go on for ever.
    if first_with_records && piece.is_idle() {
        piece.stop = corrupt(&records, "the broker sent no whole batch that reaches it");
    }
    Ok(piece)
}
