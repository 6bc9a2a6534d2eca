//! Calls that manage the cluster.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use semel_protocol::ErrorCode;
use semel_protocol::messages::{CreatableTopic, CreatableTopicConfig, CreateTopicsRequest};
use tokio::time::Instant;

use crate::cluster::{AutoCreate, Cluster};
use crate::connection::Terms;
use crate::error::{Error, ErrorExt, ErrorKind};
use crate::settings::millis;
use crate::topic::check_topic_name;

/// Asks for the broker's own default.
const BROKER_DEFAULT: i16 = -1;

/// Manages a cluster's topics. [`Client::admin`](crate::Client::admin) makes one.
///
/// ```no_run
/// # use semel_client::{Client, Error, NewTopic};
/// # async fn example(client: Client) -> Result<(), Error> {
/// client.admin().create_topic(NewTopic::new("orders").partitions(6)).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Admin {
    cluster: Cluster,
}

/// A topic to create. Whatever is not set takes the broker's default.
#[derive(Clone, Debug)]
#[must_use = "pass it to `Admin::create_topic`"]
pub struct NewTopic(CreatableTopic);

impl NewTopic {
    /// A topic called `name`.
    pub fn new(name: impl Into<String>) -> Self {
        let (num_partitions, replication_factor) = (BROKER_DEFAULT.into(), BROKER_DEFAULT);
        Self(CreatableTopic { name: name.into(), num_partitions, replication_factor, ..Default::default() })
    }

    /// How many partitions it has.
    pub fn partitions(mut self, count: i32) -> Self {
        self.0.num_partitions = count;
        self
    }

    /// How many brokers hold each partition.
    pub fn replication_factor(mut self, count: i16) -> Self {
        self.0.replication_factor = count;
        self
    }

    /// Sets one of Kafka's topic settings, such as `cleanup.policy`.
    pub fn config(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.configs.push(CreatableTopicConfig { name: name.into(), value: Some(value.into()) });
        self
    }
}

impl Admin {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self { cluster }
    }

    /// Creates a topic, and waits until each of its partitions has a leader.
    ///
    /// If the name is taken, the error's [code](Error::code) is [`ErrorCode::TOPIC_ALREADY_EXISTS`].
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the topic may or may not be created.
    pub async fn create_topic(&self, NewTopic(topic): NewTopic) -> Result<(), Error> {
        check_topic_name(&topic.name)?;
        let (cluster, name) = (&self.cluster, Arc::<str>::from(topic.name.as_str()));
        let deadline = cluster.deadline();
        // Half, so that the controller's own verdict arrives before the connection is given up.
        let timeout_ms = millis(cluster.settings().request_timeout / 2);
        let request = CreateTopicsRequest { topics: vec![topic], timeout_ms, validate_only: false };
        let maybe_created = AtomicBool::new(false);
        let create = || async {
            let outcome = self.request_creation(&request, deadline).await;
            match &outcome {
                Err(error) if error.is_unanswered() || error.code() == Some(ErrorCode::REQUEST_TIMED_OUT) => {
                    maybe_created.store(true, Ordering::Relaxed);
                }
                // A retry has met what its own first attempt made.
                Err(error) if error.code() == Some(ErrorCode::TOPIC_ALREADY_EXISTS) => {
                    return if maybe_created.load(Ordering::Relaxed) { Ok(()) } else { outcome };
                }
                _ => {}
            }
            outcome
        };
        cluster.persist(format!("create the topic {name:?}"), deadline, create).await?;
        let task = format!("find the leaders of the new topic {name:?}");
        cluster.persist(task, deadline, || self.check_leaders(&name, deadline)).await
    }

    async fn request_creation(&self, request: &CreateTopicsRequest, deadline: Instant) -> Result<(), Error> {
        let controller = self.cluster.controller(deadline).await?;
        let response = controller.call(request, Terms::until(deadline)).await?;
        let outcome = match response.topics.first() {
            Some(topic) if !topic.error_code.is_error() => Ok(()),
            Some(topic) => Err(Error::from_code(topic.error_code, topic.error_message.as_deref())),
            None => Err(Error::new(ErrorKind::Corrupt, "the response leaves the topic out")),
        };
        outcome.map_err(|error| error.on(controller.address()))
    }

    async fn check_leaders(&self, name: &Arc<str>, deadline: Instant) -> Result<(), Error> {
        let topic = self.cluster.topic(name, AutoCreate::No, deadline).await?;
        if topic.partitions.iter().all(|partition| partition.leader.is_some()) {
            return Ok(());
        }
        Err(Error::from_code(ErrorCode::LEADER_NOT_AVAILABLE, None))
    }
}
