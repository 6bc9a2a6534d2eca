//! Where the example runs: its cluster, and its names there.

use semel::testing::TestCluster;
use semel::{Client, ClientBuilder, Error, NewTopic, TopicPartition};

const PARTITIONS: i32 = 6;

#[derive(Clone)]
pub struct Site {
    client: ClientBuilder,
    pub orders: String,
    pub invoices: String,
    pub group: String,
}

impl Site {
    /// Three brokers inside this process, which run for as long as a client needs them.
    pub fn embedded() -> Self {
        Self::new(TestCluster::builder().brokers(3).start().client_builder())
    }

    pub fn on_kafka(bootstrap: String) -> Self {
        Self::new(Client::builder(bootstrap))
    }

    fn new(client: ClientBuilder) -> Self {
        // New names keep a run apart from earlier ones, and from whatever else is in the cluster.
        let run = format!("semel-{:08x}", fastrand::u32(..));
        Self {
            client,
            orders: format!("{run}-orders"),
            invoices: format!("{run}-invoices"),
            group: format!("{run}-billing"),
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
