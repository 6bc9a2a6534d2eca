//! Finding the cluster, and saying why it cannot be found.

use std::net::Ipv4Addr;

use semel::testing::TransactionVersion;
use semel::{Client, ErrorKind, NewTopic};
use semel_client::internal;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

use crate::support::*;

/// Servers on loopback that are not brokers. They stop when this is dropped.
#[derive(Default)]
struct Peers {
    servers: JoinSet<()>,
    reserved: Vec<TcpSocket>,
}

impl Peers {
    async fn serve(&mut self, host: &str, serve: impl Fn(TcpStream, &mut JoinSet<()>) + Send + 'static) -> String {
        let listener = TcpListener::bind((host, 0)).await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        self.servers.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                serve(stream, &mut connections);
            }
        });
        address
    }

    /// Answers whatever comes with `reply`, and keeps the connection open.
    async fn answering(&mut self, reply: &'static [u8]) -> String {
        let serve = move |mut stream: TcpStream, connections: &mut JoinSet<()>| {
            connections.spawn(async move {
                while stream.read(&mut [0; 1024]).await.is_ok_and(|read| read > 0) {
                    _ = stream.write_all(reply).await;
                }
            });
        };
        self.serve("127.0.0.1", serve).await
    }

    async fn silent(&mut self) -> String {
        self.answering(b"").await
    }

    async fn http(&mut self) -> String {
        self.answering(b"HTTP/1.1 400 Bad Request\r\n\r\n").await
    }

    /// A port that is bound, so that nothing else gets it, but does not listen.
    fn refusing(&mut self) -> String {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        self.reserved.push_mut(socket).local_addr().unwrap().to_string()
    }

    async fn ipv6_door_to(&mut self, broker: String) -> String {
        let serve = move |mut stream: TcpStream, connections: &mut JoinSet<()>| {
            let broker = TcpStream::connect(broker.clone());
            connections.spawn(async move { _ = copy_bidirectional(&mut stream, &mut broker.await.unwrap()).await });
        };
        self.serve("::1", serve).await
    }
}

#[test]
fn the_client_learns_the_transaction_version_on_connecting() {
    on_any_cluster(async |kafka| {
        let client = kafka.client_builder().connect().await.unwrap();

        let learnt_v2 = internal::cluster(&client).transaction_version() == internal::TransactionVersion::V2;
        assert_eq!(learnt_v2, kafka.transaction_version() == TransactionVersion::V2);
    });
}

#[test]
fn a_host_name_or_an_ipv6_address_leads_to_the_cluster() {
    on_loopback(async || {
        let (cluster, mut peers) = (TestCluster::builder().start(), Peers::default());
        let broker = cluster.listen().unwrap();
        let by_name = broker.replace("127.0.0.1", "localhost");
        let by_ipv6 = peers.ipv6_door_to(broker).await;

        for (topic, address) in [("by-name", by_name), ("by-ipv6", by_ipv6)] {
            let client = Client::connect(address).await.unwrap();
            client.admin().create_topic(NewTopic::new(topic)).await.unwrap();
            assert!(cluster.partition(topic, 0).leader.is_some());
        }
    });
}

#[test]
fn one_good_address_among_bad_ones_is_enough() {
    on_loopback(async || {
        let (cluster, mut peers) = (TestCluster::builder().start(), Peers::default());
        let list = [peers.silent().await, peers.refusing(), cluster.listen().unwrap(), peers.http().await].join(" , ");

        // Each client tries the addresses in an order of its own.
        for clients in 1..=8 {
            Client::connect(&list).await.unwrap();
            assert_eq!(cluster.request_count(Api::Metadata), clients);
        }
    });
}

#[test]
fn wrong_addresses_are_each_named_with_their_fault() {
    on_loopback(async || {
        let mut peers = Peers::default();
        let (refusing, silent, http) = (peers.refusing(), peers.silent().await, peers.http().await);

        let builder = Client::builder(format!("{refusing},{silent},{http}")).connect_timeout(seconds(2));
        let error = builder.connect().await.unwrap_err();

        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert_mentions(&error, &[&format!("{refusing}: Connection refused"), &format!("{http}: it speaks HTTP")]);
        assert_mentions(&error, &[&format!("{silent}: it accepted the connection, but gave no answer")]);
    });
}

#[test]
fn silent_brokers_fail_the_connection_at_its_deadline() {
    on_embedded(async |kafka, cluster| {
        cluster.every(Api::ApiVersions).hold_request();
        let start = Instant::now();

        let error = kafka.client_builder().connect_timeout(seconds(3)).connect().await.unwrap_err();

        assert_eq!(start.elapsed(), seconds(3));
        assert_mentions(&error, &["broker-1.invalid:9092", "broker-2.invalid:9092", "broker-3.invalid:9092"]);
    });
}

#[test]
fn a_dropped_connect_leaves_nothing_behind() {
    on_embedded(async |kafka, cluster| {
        let (process, silence) = (kafka.instance(), cluster.every(Api::ApiVersions).hold_request());

        timeout(seconds(1), process.client_builder().connect()).await.unwrap_err();

        assert_eq!(silence.hits(), 3);
        until(|| process.connection_count() == 0 && process.task_count() == 0).await;
    });
}
