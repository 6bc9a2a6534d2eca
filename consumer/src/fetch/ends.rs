//! Where the assigned partitions end now. Fetches cannot tell, for a partition that is paused or far behind.

use std::collections::BTreeMap;

use futures::future::join_all;
use semel_client::internal::{AutoCreate, ErrorExt};
use semel_client::{Error, Offset, TopicPartition};
use tokio::time::Instant;

use super::lookup;
use super::routes::Routes;
use crate::assignment::{Answer, Listing};
use crate::errors;
use crate::shared::Shared;

pub(crate) async fn find_ends(shared: &Shared) -> Result<BTreeMap<TopicPartition, Offset>, Error> {
    let deadline = shared.cluster.deadline();
    shared.cluster.persist("find the ends of the partitions", deadline, || attempt(shared, deadline)).await
}

async fn attempt(shared: &Shared, deadline: Instant) -> Result<BTreeMap<TopicPartition, Offset>, Error> {
    let (topics, asks) = {
        let state = shared.lock();
        (state.assignment.topics(), state.assignment.asks())
    };
    let (mut routes, mut by_leader) = (Routes::default(), BTreeMap::<_, Vec<_>>::new());
    routes.update(topics.clone(), shared.cluster.metadata(&topics, AutoCreate::No, deadline).await);
    for ask in asks {
        let route = routes.find(&ask.partition).map_err(|error| error.at(&ask.partition))?;
        by_leader.entry(route.leader).or_default().push((ask, route, Listing::Last));
    }
    let list = |(leader, asks)| lookup::listed(&shared.cluster, leader, shared.settings.isolation, asks);
    let answers = join_all(by_leader.into_iter().map(list)).await.into_iter().flatten();
    answers
        .map(|(ask, answer)| match answer {
            Answer::Found(Some(end), _) => Ok((ask.partition, end)),
            Answer::Failed(error) => Err(error.at(&ask.partition)),
            _ => Err(errors::unanswered(&ask.partition)),
        })
        .collect()
}
