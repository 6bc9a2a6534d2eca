//! What a client knows of its cluster, and how it reaches the brokers.

mod coordinator;
mod directory;
mod discovery;
mod link;

use std::fmt::Display;
use std::slice;
use std::sync::Arc;

use parking_lot::Mutex;
use semel_protocol::messages::{MetadataRequest, MetadataRequestTopic, MetadataResponse};
use semel_protocol::{BrokerId, ErrorCode, Request};
use tokio::time::Instant;

pub use self::coordinator::Coordinator;
use self::directory::Directory;
pub use self::directory::{PartitionMetadata, TopicLookup, TopicMetadata};
pub use self::link::Link;
use self::link::Slot;
use crate::address::Address;
use crate::connection::{Connection, Features, Opening, Terms};
use crate::environment::Environment;
use crate::error::{Error, ErrorExt, ErrorKind};
use crate::meter::Meter;
use crate::retry::{Backoff, persist};
use crate::settings::Settings;

/// Whether asking about a missing topic may create it, on brokers with `auto.create.topics.enable`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AutoCreate {
    /// It may.
    Yes,
    /// It may not.
    No,
}

/// The transaction protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TransactionVersion {
    /// The client registers partitions, and consecutive transactions share an epoch.
    V1,
    /// KIP-890: brokers register partitions, and each transaction has an epoch of its own.
    V2,
}

/// The shared part of a client. It runs no task: whoever needs fresh metadata asks for it.
#[derive(Clone, Debug)]
pub struct Cluster(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    bootstrap: Vec<Address>,
    settings: Settings,
    environment: Environment,
    directory: Mutex<Directory>,
    features: Mutex<Features>,
    /// For the quick requests that any broker can answer.
    any_broker: Slot,
}

impl Cluster {
    pub(crate) fn new(bootstrap: Vec<Address>, settings: Settings, environment: Environment) -> Self {
        let (directory, any_broker) = (Mutex::new(Directory::new(settings.metadata_max_age)), Slot::default());
        let features = Mutex::new(Features::NONE);
        Self(Arc::new(Shared { bootstrap, settings, environment, directory, features, any_broker }))
    }

    /// The client's settings.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// The client's environment.
    pub fn environment(&self) -> &Environment {
        &self.0.environment
    }

    /// Makes metrics with the client's label.
    pub fn meter(&self) -> Meter {
        Meter::of_client(self.settings())
    }

    /// When an operation that starts now must end.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.settings().operation_timeout
    }

    /// The client's retry schedule.
    pub fn backoff(&self) -> Backoff {
        Backoff::new(self.environment(), self.settings().retry_backoff, self.settings().retry_backoff_max)
    }

    /// [`persist`] on the client's retry schedule.
    pub async fn persist<T, Attempt: Future<Output = Result<T, Error>>>(
        &self,
        task: impl Display,
        deadline: Instant,
        attempt: impl FnMut() -> Attempt,
    ) -> Result<T, Error> {
        persist(task, deadline, self.backoff(), attempt).await
    }

    /// What the cluster has finalized, by the latest word of any broker that this client has connected to.
    pub fn transaction_version(&self) -> TransactionVersion {
        if self.0.features.lock().transaction_version >= 2 { TransactionVersion::V2 } else { TransactionVersion::V1 }
    }

    /// Asks a broker about `topics`, once. The answers are in the same order, and never older than earlier ones.
    pub async fn metadata(
        &self,
        topics: &[Arc<str>],
        create: AutoCreate,
        deadline: Instant,
    ) -> Result<Vec<TopicLookup>, Error> {
        let response = self.read_metadata(Some(topics), create, deadline).await?;
        let mut found = self.0.directory.lock().absorb(response);
        found.sort_by(|(a, _), (b, _)| a.cmp(b));
        let lookup = |topic: &Arc<str>| match found.binary_search_by(|(name, _)| name.cmp(topic)) {
            Ok(index) => found[index].1.clone(),
            Err(_) => Err(Error::new(ErrorKind::Unavailable, format!("the metadata leaves out the topic {topic:?}"))),
        };
        Ok(topics.iter().map(lookup).collect())
    }

    /// [`metadata`](Self::metadata) for one topic.
    pub async fn topic(&self, name: &Arc<str>, create: AutoCreate, deadline: Instant) -> TopicLookup {
        self.metadata(slice::from_ref(name), create, deadline).await?.remove(0)
    }

    /// Asks a broker about every topic, once.
    pub async fn all_topics(&self, deadline: Instant) -> Result<Vec<(Arc<str>, TopicLookup)>, Error> {
        let response = self.read_metadata(None, AutoCreate::No, deadline).await?;
        Ok(self.0.directory.lock().absorb(response))
    }

    /// One broker's whole answer about `topics`, or about every topic, with what the directory does not keep.
    pub(crate) async fn survey(
        &self,
        topics: Option<&[Arc<str>]>,
        deadline: Instant,
    ) -> Result<MetadataResponse, Error> {
        let response = self.read_metadata(topics, AutoCreate::No, deadline).await?;
        self.0.directory.lock().absorb(response.clone());
        Ok(response)
    }

    async fn read_metadata(
        &self,
        topics: Option<&[Arc<str>]>,
        create: AutoCreate,
        deadline: Instant,
    ) -> Result<MetadataResponse, Error> {
        let named = |name: &Arc<str>| MetadataRequestTopic { name: Some(name.to_string()), ..Default::default() };
        let request = MetadataRequest {
            topics: topics.map(|topics| topics.iter().map(named).collect()),
            allow_auto_topic_creation: create == AutoCreate::Yes,
            ..Default::default()
        };
        // Below version 4, asking would always create the topic.
        let (response, broker) = self.ask_any(&request, Terms::until(deadline).versions(4..=i16::MAX)).await?;
        if response.error_code == ErrorCode::REBOOTSTRAP_REQUIRED {
            self.0.directory.lock().forget_brokers();
        }
        if response.error_code.is_error() {
            self.0.any_broker.discard(&broker);
        }
        Error::check(response.error_code).map_err(|error| error.on(broker.address()))?;
        Ok(response)
    }

    /// Sends a request that changes nothing to whichever broker answers.
    pub async fn ask_any<R: Request>(&self, request: &R, terms: Terms) -> Result<(R::Response, Connection), Error> {
        let deadline = terms.deadline();
        let broker = self.0.any_broker.get_or_open(deadline, discovery::reach_any(self, deadline)).await?;
        let mut response = broker.call(request, terms).await.map_err(Error::answered);
        if response.is_err() {
            let demand = Box::pin(self.opening(broker.address(), deadline).demand_for_sasl(&broker)).await;
            response = demand.map_or(response, Err);
        }
        let (mut directory, now) = (self.0.directory.lock(), Instant::now());
        if response.is_err() {
            directory.note_failure(broker.address(), now);
        }
        if response.is_err() || directory.is_pestered(now) {
            self.0.any_broker.discard(&broker);
        }
        Ok((response?, broker))
    }

    /// A handle to `broker` that connects on demand, with a connection of its own.
    pub fn link(&self, broker: BrokerId) -> Link {
        Link::new(self.clone(), broker)
    }

    /// Where `broker` was last said to be.
    pub fn address_of(&self, broker: BrokerId) -> Option<Address> {
        self.0.directory.lock().address_of(broker)
    }

    /// Opens a new connection to `broker`, once.
    pub async fn connect(&self, broker: BrokerId, deadline: Instant) -> Result<Connection, Error> {
        let unlisted = || Error::new(ErrorKind::Unavailable, format!("broker {broker} is not among the live brokers"));
        self.open(&self.address_of(broker).ok_or_else(unlisted)?, deadline).await
    }

    /// Opens a connection to the broker that takes changes to the cluster.
    pub(crate) async fn controller(&self, deadline: Instant) -> Result<Connection, Error> {
        self.metadata(&[], AutoCreate::No, deadline).await?;
        let controller = self.0.directory.lock().controller();
        self.connect(controller.ok_or_else(|| Error::from_code(ErrorCode::NOT_CONTROLLER, None))?, deadline).await
    }

    fn opening<'a>(&'a self, address: &'a Address, deadline: Instant) -> Opening<'a> {
        Opening::new(address, self.settings(), self.environment(), deadline)
    }

    async fn open(&self, address: &Address, deadline: Instant) -> Result<Connection, Error> {
        let (connection, features) = self.opening(address, deadline).open().await?;
        let mut latest = self.0.features.lock();
        *latest = features.max(*latest);
        Ok(connection)
    }
}
