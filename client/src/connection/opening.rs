//! The steps from an address to a connection that is ready, and why one of them failed.

use std::sync::Arc;

use semel_protocol::messages::{ApiVersionsResponse, MetadataRequest, MetadataResponse, SaslHandshakeRequest};
use tokio::time::{Instant, timeout_at};

use super::authentication::{Session, demand_for_sasl};
use super::driver::Driver;
use super::inbox::{Inbox, Renewer};
use super::versions::{Features, Versions};
use super::{Connection, LastThrottle, Terms, Wire};
use crate::address::Address;
use crate::environment::{Environment, Transport};
use crate::error::{ConnectStep, Error, ErrorExt, ErrorKind};
use crate::meter::Meter;
use crate::settings::Settings;

/// A new connection, and what its broker has said of its cluster.
pub(crate) struct Opened {
    pub connection: Connection,
    pub features: Features,
    /// Without topics.
    pub metadata: MetadataResponse,
}

/// One attempt to connect.
pub(crate) struct Opening<'a> {
    address: &'a Address,
    settings: &'a Settings,
    environment: &'a Environment,
    last_throttle: &'a Arc<LastThrottle>,
    started: Instant,
    deadline: Instant,
}

impl<'a> Opening<'a> {
    /// It ends by `deadline`, and within the connect timeout.
    pub fn new(
        address: &'a Address,
        settings: &'a Settings,
        environment: &'a Environment,
        last_throttle: &'a Arc<LastThrottle>,
        deadline: Instant,
    ) -> Self {
        let started = Instant::now();
        Self {
            address,
            settings,
            environment,
            last_throttle,
            started,
            deadline: deadline.min(started + settings.connect_timeout),
        }
    }

    /// Connects, learns the broker's versions, authenticates, and asks which cluster this is.
    pub async fn open(self) -> Result<Opened, Error> {
        let opening = async {
            self.settings.security.check_exposure(self.address).map_err(|error| error.during(ConnectStep::Tls))?;
            let session = self.settings.security.authenticator.clone().map(Session::new).map(Arc::new);
            let (wire, offer) = self.greet(self.reach().await?, session.clone()).await?;
            let (versions, features) = Versions::agree(&offer, self.settings.limit_to_kafka_2_8);
            let connection = Connection { wire: Arc::new(wire), versions: Arc::new(versions), cluster: None };
            if let Some(session) = session {
                let has_sasl = connection.version::<SaslHandshakeRequest>(1..=1);
                has_sasl.map_err(|error| error.context("it has no SASL").during(ConnectStep::Authentication))?;
                Box::pin(session.authenticate(&connection.wire, self.deadline)).await?;
            }
            let metadata = self.ask_for_cluster(&connection).await?;
            Ok(Opened { connection, features, metadata })
        };
        let opened = opening.await.map_err(|error: Error| error.on(self.address));
        let meter =
            Meter::of_client(self.settings).labelled("outcome", if opened.is_ok() { "opened" } else { "failed" });
        meter.counter("semel_connections_total").increment(1);
        opened
    }

    async fn ask_for_cluster(&self, connection: &Connection) -> Result<MetadataResponse, Error> {
        let request = MetadataRequest { topics: Some(Vec::new()), ..Default::default() };
        // Version 2 brought the cluster's id.
        match connection.call(&request, Terms::until(self.deadline).versions(2..=i16::MAX)).await {
            Ok(metadata) => Ok(metadata),
            Err(error) => Err(Box::pin(self.demand_for_sasl(connection)).await.unwrap_or_else(|| error.answered())),
        }
    }

    /// Finds out whether `failed` was closed for want of SASL. Such a broker hangs up like one that restarts.
    async fn demand_for_sasl(&self, failed: &Connection) -> Option<Error> {
        let is_suspect = self.settings.security.authenticator.is_none() && failed.is_closed();
        failed.version::<SaslHandshakeRequest>(1..=1).ok().filter(|_| is_suspect)?;
        let (wire, _) = self.greet(self.reach().await.ok()?, None).await.ok()?;
        timeout_at(self.deadline, demand_for_sasl(&wire)).await.ok()?
    }

    async fn reach(&self) -> Result<Box<dyn Transport>, Error> {
        let stream = self.dial().await?;
        let Some(encryptor) = &self.settings.security.encryptor else { return Ok(stream) };
        let handshake = encryptor.encrypt(self.address, stream);
        match self.step(ConnectStep::Tls, "the TLS handshake did not finish", handshake).await {
            Err(error) if error.kind() == ErrorKind::Unavailable && self.speaks_plaintext().await => {
                let message = "it speaks plaintext, but this client is set up for TLS";
                Err(Error::new(ErrorKind::Misconfigured, message).during(ConnectStep::Tls))
            }
            outcome => outcome,
        }
    }

    /// A plaintext listener hangs up on TLS like a broker that restarts, so it is asked for its versions, and no more.
    async fn speaks_plaintext(&self) -> bool {
        let anonymous = Settings::default();
        let probe = Opening { settings: &anonymous, ..*self };
        let greeting = async { probe.greet(probe.dial().await?, None).await };
        Instant::now() < self.deadline && Box::pin(greeting).await.is_ok()
    }

    async fn dial(&self) -> Result<Box<dyn Transport>, Error> {
        let refused = |error: std::io::Error| {
            let of_io =
                |error: std::io::Error| Error::new(ErrorKind::Unavailable, error.to_string()).with_source(error);
            error.downcast::<Error>().unwrap_or_else(of_io)
        };
        let dialling = async { self.environment.connector().connect(self.address).await.map_err(refused) };
        self.step(ConnectStep::Tcp, "no connection", dialling).await
    }

    async fn greet(
        &self,
        stream: Box<dyn Transport>,
        session: Option<Arc<Session>>,
    ) -> Result<(Wire, ApiVersionsResponse), Error> {
        let correlation_ids = Arc::default();
        let new_wire = || Wire::new(self.address, self.settings, Arc::clone(&correlation_ids));
        let (wire, submissions) = new_wire();
        let renewer = session.map(|session| Renewer::new(session, self.settings.connect_timeout, new_wire()));
        let driver = Driver::new(
            self.address.clone(),
            self.settings,
            Inbox::new(submissions, renewer),
            self.last_throttle.clone(),
        );
        self.environment.spawn(driver.run(stream));
        let silence = "it accepted the connection, but gave no answer";
        let offer = self.step(ConnectStep::Protocol, silence, wire.ask_versions()).await?;
        Ok((wire, offer))
    }

    /// Gives `work` until the deadline. An error is put down to `step`, unless it names another.
    async fn step<T>(
        &self,
        step: ConnectStep,
        silence: &str,
        work: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let patience = self.deadline - self.started;
        let late = |_| Err(Error::new(ErrorKind::Unavailable, format!("{silence} within {patience:.1?}")));
        let outcome = timeout_at(self.deadline, work).await.unwrap_or_else(late);
        outcome.map_err(|error| if error.connect_step().is_some() { error } else { error.during(step) })
    }
}
