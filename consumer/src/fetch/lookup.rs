//! The requests that find a position.

use std::collections::BTreeMap;

use semel_client::internal::{Cluster, ErrorExt, Operation, Resource, Terms, by_topic, millis};
use semel_client::{BrokerId, Error, ErrorCode};
use semel_protocol::messages::{ListOffsetsPartition, ListOffsetsRequest, ListOffsetsTopic};

use super::Answers;
use super::by_name::{ids_of, mistaken, mistaken_topics};
use super::routes::Route;
use crate::assignment::{Answer, Ask, Listing};
use crate::commit::read_starts;
use crate::shared::{Group, Shared};
use crate::{Isolation, errors};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
/// The first version of ListOffsets that has an isolation level.
const FIRST_VERSION: i16 = 2;

pub(super) async fn committed(shared: &Shared, group: &Group, asks: Vec<Ask>) -> Answers {
    let partitions: Vec<_> = asks.iter().map(|ask| ask.partition.clone()).collect();
    let answers = read_starts(shared, group, &partitions).await.into_iter().map(|found| match found {
        Ok(committed) => Answer::Committed(committed),
        Err(error) if error.code() == Some(ErrorCode::UNSTABLE_OFFSET_COMMIT) => Answer::Unstable(error),
        Err(error) => Answer::Failed(error.context(format!("could not read the offset of group {:?}", group.id))),
    });
    asks.into_iter().zip(answers).collect()
}

pub(super) async fn listed(
    cluster: &Cluster,
    broker: BrokerId,
    isolation: Isolation,
    asks: Vec<(Ask, Route, Listing)>,
) -> Answers {
    let deadline = cluster.deadline();
    let exchange = async {
        // The connection for fetches may be held by one, and lookups are too rare to keep another open.
        let connection = cluster.connect(broker, deadline).await?;
        // A leader that lags would list the offsets of an earlier topic. Those of a later one fail the next fetch.
        let others =
            mistaken_topics(&connection, &ids_of(asks.iter().map(|(ask, route, _)| (ask, route))), deadline).await?;
        let terms = Terms::until(deadline).versions(FIRST_VERSION..=i16::MAX);
        Ok::<_, Error>((connection.call(&request(cluster, isolation, &asks), terms).await?, connection, others))
    };
    let (response, connection, others) = match exchange.await {
        Ok(exchanged) => exchanged,
        Err(error) => return asks.into_iter().map(|(ask, ..)| (ask, Answer::Failed(error.clone()))).collect(),
    };
    let mut listed = BTreeMap::new();
    for topic in &response.topics {
        listed.extend(topic.partitions.iter().map(|each| ((topic.name.as_str(), each.partition_index), each)));
    }
    let answer = |(ask, ..): (Ask, _, _)| {
        let found = listed.get(&(ask.partition.topic(), ask.partition.partition()));
        let found = found.ok_or_else(|| errors::unanswered(&ask.partition));
        let found = found.and_then(|found| Error::check_read(found.error_code).map(|()| found));
        let found =
            found.and_then(|found| if others.contains(ask.partition.topic()) { Err(mistaken()) } else { Ok(found) });
        let found = found.map_err(|error| error.needing(Operation::Describe, Resource::Topic(&ask.partition.topic())));
        let answer = found.map(|found| Answer::Found(found.offset.known(), found.leader_epoch));
        (ask, answer.unwrap_or_else(|error| Answer::Failed(error.on(connection.address()))))
    };
    asks.into_iter().map(answer).collect()
}

fn request(cluster: &Cluster, isolation: Isolation, asks: &[(Ask, Route, Listing)]) -> ListOffsetsRequest {
    let partitions = asks.iter().map(|(ask, route, listing)| {
        let timestamp = match listing {
            Listing::First => EARLIEST,
            Listing::Last => LATEST,
            Listing::At(time) => time.as_millis().max(0),
        };
        let (partition_index, current_leader_epoch) = (ask.partition.partition(), route.leader_epoch);
        (&ask.partition, ListOffsetsPartition { partition_index, current_leader_epoch, timestamp })
    });
    ListOffsetsRequest {
        replica_id: BrokerId::NONE,
        isolation_level: isolation.level(),
        topics: by_topic(partitions).map(|(name, partitions)| ListOffsetsTopic { name, partitions }).collect(),
        timeout_ms: millis(cluster.settings().request_timeout),
    }
}
