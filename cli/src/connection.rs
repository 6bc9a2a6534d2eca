//! The flags with which every command reaches Kafka.

use std::cell::OnceCell;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use semel::{ClientBuilder, Properties};

/// Not `KAFKA_`, under which a broker's container keeps the broker's own settings.
const VARIABLE_PREFIX: &str = "SEMEL_KAFKA_";

/// How to reach Kafka.
#[derive(Args)]
#[command(next_help_heading = "Kafka")]
pub struct Connection {
    /// One or more brokers, separated by commas
    #[arg(short, long, env = "SEMEL_BOOTSTRAP", hide_env_values = true, value_name = "HOST:PORT")]
    bootstrap: Option<String>,
    /// A file of Java's or librdkafka's properties, such as a cloud console's client.properties
    #[arg(short = 'F', long, env = "SEMEL_PROPERTIES_FILE", value_name = "FILE")]
    properties_file: Option<PathBuf>,
    /// One property, which may be repeated. Keep secrets in the file, or in variables such as SEMEL_KAFKA_SASL_PASSWORD
    #[arg(short = 'X', long = "property", value_name = "KEY=VALUE")]
    pairs: Vec<String>,
    /// The name under which brokers log this client and apply quotas [default: semel]
    #[arg(long, env = "SEMEL_CLIENT_ID", value_name = "NAME")]
    client_id: Option<String>,
    /// They are read once, since the file may be a pipe, and reading logs warnings.
    #[arg(skip)]
    properties: OnceCell<Properties>,
}

impl Connection {
    /// For the builders of producers and consumers. Apply a command's own flags after them, so that those win.
    pub fn properties(&self) -> anyhow::Result<&Properties> {
        match self.properties.get() {
            Some(properties) => Ok(properties),
            None => self.read().map(|properties| self.properties.get_or_init(|| properties)),
        }
    }

    /// A client that has yet to `connect` or `build_lazy`.
    pub fn client(&self) -> anyhow::Result<ClientBuilder> {
        let properties = self.properties()?;
        let names_brokers =
            ["bootstrap.servers", "metadata.broker.list"].iter().any(|key| properties.get(key).is_some());
        ensure!(names_brokers, "no broker is named; give -b HOST:PORT, or -F with a file that has bootstrap.servers");
        Ok(ClientBuilder::from_properties(properties)?)
    }

    fn read(&self) -> anyhow::Result<Properties> {
        let file = self.properties_file.as_ref().map(Properties::from_file).transpose()?.unwrap_or_default();
        // Split here, since clap would repeat a mistyped secret in its complaint.
        let pairs: Option<Vec<_>> = self.pairs.iter().map(|pair| pair.split_once('=')).collect();
        let pairs = Properties::from_pairs(pairs.context("-X takes KEY=VALUE")?)?;
        let flags = [("bootstrap.servers", &self.bootstrap), ("client.id", &self.client_id)];
        let flags = flags.into_iter().filter_map(|(key, flag)| Some((key, flag.as_ref().filter(|it| !it.is_empty())?)));
        Ok(file.merge(Properties::from_env(VARIABLE_PREFIX)?).merge(pairs).merge(Properties::from_pairs(flags)?))
    }
}
