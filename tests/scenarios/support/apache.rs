//! Where Apache Kafka is, if a run asks for it.

use std::env;
use std::sync::LazyLock;

use semel::testing::TransactionVersion;

/// A running cluster with the settings of `scripts/test-on-kafka`.
#[derive(Debug)]
pub struct Apache {
    pub bootstrap: String,
    pub transaction_version: TransactionVersion,
}

/// The first source that has a cluster wins. It is asked once, outside any runtime, and may block.
pub fn requested() -> Option<&'static Apache> {
    const SOURCES: &[fn() -> Option<Apache>] = &[
        from_environment,
        #[cfg(feature = "testcontainers")]
        super::containers::start,
    ];
    static APACHE: LazyLock<Option<Apache>> = LazyLock::new(|| SOURCES.iter().find_map(|source| source()));
    APACHE.as_ref()
}

/// A variable that is set but empty is a mistake, which the client reports, and no reason to use another cluster.
fn from_environment() -> Option<Apache> {
    let bootstrap = env::var_os("SEMEL_TEST_KAFKA")?.to_string_lossy().into_owned();
    let transaction_version = match env::var("SEMEL_TEST_TV").unwrap_or_default().trim() {
        "1" => TransactionVersion::V1,
        "2" => TransactionVersion::V2,
        other => panic!("SEMEL_TEST_TV is {other:?}; set it to the transaction version of SEMEL_TEST_KAFKA, 1 or 2"),
    };
    Some(Apache { bootstrap, transaction_version })
}
