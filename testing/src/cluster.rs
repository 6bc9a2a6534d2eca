//! Joins Semel's clients to the in-process brokers.

use std::io;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_trait::async_trait;
use semel_broker_core::{Cluster, ClusterBuilder};
use semel_client::internal::{Address, Connector, Environment, Transport, WallClock, with_environment};
use semel_client::{Client, ClientBuilder, Timestamp};

use crate::Instance;

/// Kafka brokers inside the test, and clients that reach them in memory.
///
/// It dereferences to [`Cluster`], which has the faults, the controls, the means of inspection and
/// [`listen`](Cluster::listen) for clients over TCP. Its clients keep it running, and its clones share it.
///
/// ```
/// # use semel_testing::TestCluster;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), semel_client::Error> {
/// let cluster = TestCluster::builder().brokers(3).topic("orders", 6).start();
/// let orders = cluster.client().admin().describe_topic("orders").await?;
/// assert_eq!(orders.partitions.len(), 6);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct TestCluster {
    cluster: Cluster,
    seeds_issued: Arc<AtomicU64>,
}

impl TestCluster {
    /// Starts describing a cluster.
    pub fn builder() -> ClusterBuilder<Self> {
        ClusterBuilder::default()
    }

    /// A new client with default settings.
    pub fn client(&self) -> Client {
        self.client_builder().build_lazy().expect("the default settings and the cluster's addresses are valid")
    }

    /// A builder for a client of this cluster. The client reads the brokers' wall clock, and its random choices differ
    /// from other clients' but are the same in every run.
    pub fn client_builder(&self) -> ClientBuilder {
        let world = Arc::new(World(self.cluster.clone()));
        let seed = self.seeds_issued.fetch_add(1, Ordering::Relaxed);
        let environment = Environment::default().with_connector(world.clone()).with_wall_clock(world).with_seed(seed);
        with_environment(Client::builder(self.cluster.pipe_addresses()), environment)
    }

    /// A new simulated process whose clients use this cluster.
    pub fn instance(&self) -> Instance {
        Instance::new(self.client_builder())
    }

    /// Gives later clients other random choices.
    pub(crate) fn reseed(&self, seed: u64) {
        self.seeds_issued.store(seed, Ordering::Relaxed);
    }
}

impl From<Cluster> for TestCluster {
    fn from(cluster: Cluster) -> Self {
        Self { cluster, seeds_issued: Arc::default() }
    }
}

impl Deref for TestCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

/// The cluster, as a client's network and clock.
struct World(Cluster);

#[async_trait]
impl Connector for World {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Transport>> {
        Ok(Box::new(self.0.open_pipe(address.host(), address.port())?))
    }
}

impl WallClock for World {
    fn now(&self) -> Timestamp {
        self.0.wall_time().into()
    }
}
