//! An in-process Kafka cluster for tests and local development. It keeps everything in memory.
//!
//! The brokers speak Kafka's wire protocol over in-memory pipes or TCP, so any client works with them. They enforce
//! Kafka's rules for idempotence, transactions and consumer groups, and leave open the gaps that Kafka leaves open: a
//! stricter broker would hide the faults that lose data. Over pipes they run on tokio's paused clock, where the same
//! requests always have the same outcome and an idle cluster sets no timer.
//!
//! ```
//! use semel_broker_core::{Api, Cluster};
//! use semel_protocol::BrokerId;
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! let cluster = Cluster::builder().brokers(3).topic("orders", 6).start();
//!
//! // The next batch is stored, but its producer never hears so.
//! cluster.next(Api::Produce).lose_response();
//! cluster.stop_broker(BrokerId(1));
//!
//! assert_eq!(cluster.partition("orders", 0).leader, Some(BrokerId(2)));
//! assert!(cluster.committed_records("orders").is_empty());
//! # }
//! ```
//!
//! [`Api`] lists the requests that are served, and [`Cluster`] has the controls and the means of inspection.
//!
//! # What is not modelled
//!
//! - **Replication lag.** Followers copy instantly, so every running replica is in sync, the high watermark is the
//!   log's end, and only [`Cluster::elect_unclean_leader`] truncates a log. Every broker knows of a new leader at once.
//! - **Segments, retention and compaction.** A log grows until a test calls [`Cluster::delete_records_before`] or
//!   [`Cluster::empty_batch`]. Batches keep their producer's codec, and timestamps are not checked against the clock.
//! - **Preferred read replicas.**
//! - **Share groups and streams groups.** Committed offsets never expire, and a group's initial rebalance delay is not
//!   extended as members arrive.
//! - **Groups that mix the classic and KIP-848 protocols.** A group changes protocol only while empty. The coordinator
//!   matches patterns and assigns within the heartbeat, where Kafka may take a few more, and ignores racks.
//! - **The internal topics.** A coordinator's state survives every move and loads in no time, and a leader can always
//!   reach it. A transaction is aborted at its timeout exactly, where Kafka takes up to 10 seconds more.
//! - **Two-phase commit** (KIP-939).
//! - **TLS, SASL, ACLs, quotas** and the closing of idle connections. [`FaultBuilder`] stages their errors and
//!   throttling.
//! - **Admin requests** that alter configs or reassign partitions.
//! - **Request versions that Kafka 4.0 removed**, and message formats before 2.

mod api;
mod cluster;
mod driver;
mod machine;
mod model;
mod requests;
mod settings;
mod time;

pub use api::Api;
pub use cluster::{
    BatchKind, Cluster, ClusterBuilder, CommittedOffset, Fault, FaultBuilder, FetchSessionInfo, GroupInfo, GroupStage,
    MemberInfo, PartitionInfo, RecordStatus, StoredBatch, StoredRecord, TransactionInfo,
};
pub use machine::SeenRequest;
pub use settings::{Release, TransactionVersion};
