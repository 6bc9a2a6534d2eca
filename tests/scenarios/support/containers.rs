//! Apache Kafka in a Docker container, for `cargo test --test scenarios --features testcontainers`.
//!
//! It is one broker at transaction version 2. CI type-checks this file, and does not run it.

use std::mem;
use std::process::{Command, Stdio};

use semel::testing::TransactionVersion;
use testcontainers::core::ContainerPort;
use testcontainers::runners::SyncRunner;
use testcontainers::{ContainerRequest, Image, ImageExt};
use testcontainers_modules::kafka::apache::{KAFKA_PORT, Kafka};

use super::apache::Apache;
use super::seconds;

/// The module's default, 3.8, has no transaction version 2.
const RELEASE: &str = "4.1.0";

const SETTINGS: &[(&str, &str)] = &[
    ("node.id", "1"),
    // The defaults need three brokers.
    ("transaction.state.log.replication.factor", "1"),
    ("transaction.state.log.min.isr", "1"),
    // As `scripts/kafka` and `scripts/test-on-kafka` set them.
    ("offsets.topic.num.partitions", "3"),
    ("transaction.state.log.num.partitions", "3"),
    ("group.initial.rebalance.delay.ms", "0"),
    ("auto.create.topics.enable", "false"),
    ("transaction.abort.timed.out.transaction.cleanup.interval.ms", "500"),
    ("group.min.session.timeout.ms", "500"),
    ("group.consumer.min.session.timeout.ms", "500"),
    ("group.consumer.session.timeout.ms", "4000"),
    ("group.consumer.min.heartbeat.interval.ms", "100"),
    ("group.consumer.heartbeat.interval.ms", "500"),
];

/// Starts a broker. The feature asks for one, so having no Docker is a failure.
pub fn start() -> Option<Apache> {
    let image = Kafka::default().with_jvm_image().with_tag(RELEASE);
    let image = SETTINGS.iter().fold(image, |image, (setting, value)| {
        image.with_env_var(format!("KAFKA_{}", setting.to_uppercase().replace('.', "_")), *value)
    });
    // The module has the broker advertise this address.
    Some(Apache { bootstrap: launch(image, KAFKA_PORT), transaction_version: TransactionVersion::V2 })
}

/// Starts a container that lasts as long as this process, and returns the loopback address of its `port`.
pub fn launch<I: Image>(image: ContainerRequest<I>, port: ContainerPort) -> String {
    let name = format!("semel-tests-{:08x}", fastrand::u32(..));
    remove_at_exit(&name);
    let image = image.with_container_name(name).with_startup_timeout(seconds(180));
    let container = image.start().expect("the feature `testcontainers` needs a running Docker engine");
    let address = format!("127.0.0.1:{}", container.get_host_port_ipv4(port).unwrap());
    // Dropping it would remove the container now.
    mem::forget(container);
    address
}

/// The scenarios share the container, and Rust runs no destructor after the last test. So a shell waits for its input
/// to close, which happens however this process ends.
fn remove_at_exit(container: &str) {
    let script = r#"trap '' HUP INT TERM; read -r _; docker rm --force --volumes "$1""#;
    let shell =
        Command::new("sh").args(["-c", script, "sh", container]).stdin(Stdio::piped()).stdout(Stdio::null()).spawn();
    mem::forget(shell.expect("the feature `testcontainers` needs `sh`, to remove its container"));
}
