//! Where the example runs: its cluster, and its names there.

use std::time::Duration;

use semel::testing::TestCluster;
use semel::{Client, ClientBuilder, Error, NewTopic, TopicPartition};

const PARTITIONS: i32 = 6;

#[derive(Clone)]
pub struct Site {
    client: ClientBuilder,
    pub orders: String,
    pub invoices: String,
    pub group: String,
    pub transactional_id: String,
    /// How long a dead processor keeps its partitions. It is the least that the brokers allow.
    pub session_timeout: Duration,
}

impl Site {
    /// Three brokers inside this process, which run for as long as a client needs them.
    pub fn embedded() -> Self {
        let session_timeout = Duration::from_secs(1);
        let cluster = TestCluster::builder().brokers(3).min_session_timeout(session_timeout).start();
        Self::new(cluster.client_builder(), session_timeout)
    }

    pub fn on_kafka(bootstrap: String) -> Self {
        // The default of `group.min.session.timeout.ms`.
        Self::new(Client::builder(bootstrap), Duration::from_secs(6))
    }

    fn new(client: ClientBuilder, session_timeout: Duration) -> Self {
        // New names keep a run apart from earlier ones, and from whatever else is in the cluster.
        let run = format!("semel-{:08x}", fastrand::u32(..));
        Self {
            client,
            orders: format!("{run}-orders"),
            invoices: format!("{run}-invoices"),
            group: format!("{run}-billing"),
            transactional_id: format!("{run}-billing-0"),
            session_timeout,
        }
    }

    pub fn client_builder(&self) -> ClientBuilder {
        self.client.clone()
    }

    pub async fn create_topics(&self, client: &Client) -> Result<(), Error> {
        for topic in [&self.orders, &self.invoices] {
            client.admin().create_topic(NewTopic::new(topic).partitions(PARTITIONS)).await?;
        }
        Ok(())
    }
}

pub fn partitions(topic: &str) -> impl Iterator<Item = TopicPartition> {
    (0..PARTITIONS).map(move |number| TopicPartition::new(topic, number))
}
