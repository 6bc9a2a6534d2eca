//! Finds any broker that answers.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep};

use super::Cluster;
use crate::connection::Connection;
use crate::error::{Error, ErrorKind};

/// How long one address has to itself. A silent one must not use up the deadline of those after it.
const HEAD_START: Duration = Duration::from_millis(250);

/// Tries the known brokers, and then the bootstrap addresses: the whole cluster may have moved (KIP-899).
pub(super) async fn reach_any(cluster: &Cluster, deadline: Instant) -> Result<Connection, Error> {
    let now = Instant::now();
    let mut generator = cluster.environment().fork_generator();
    let mut addresses = cluster.0.directory.lock().candidates(now);
    let mut bootstrap = cluster.0.bootstrap.clone();
    bootstrap.retain(|address| !addresses.contains(address));
    generator.shuffle(&mut addresses);
    generator.shuffle(&mut bootstrap);
    addresses.extend(bootstrap);

    let head_start = HEAD_START.min((deadline - now) / (2 * addresses.len() as u32));
    let (mut untried, mut attempts, mut failures) = (addresses.iter(), FuturesUnordered::new(), Vec::new());
    while failures.len() < addresses.len() {
        attempts.extend(untried.next().map(|address| cluster.open(address, deadline)));
        tokio::select! {
            biased;
            Some(attempt) = attempts.next() => match attempt {
                Ok(connection) => return Ok(connection),
                Err(error) => failures.push(error),
            },
            () = sleep(head_start), if untried.len() > 0 => {}
        }
    }
    let mut reasons: Vec<_> = failures.iter().map(Error::to_string).collect();
    reasons.sort();
    let message = format!("no broker could be reached: {}", reasons.join("; "));
    // A broker that is down must not hide that the others refuse the client.
    let telling = failures.iter().max_by_key(|error| (error.kind() != ErrorKind::Unavailable, error.connect_step()));
    Err(telling.expect("there is a bootstrap address").standing_for(message))
}
