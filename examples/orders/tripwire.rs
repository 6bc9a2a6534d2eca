//! Stops a client just before it asks for a commit, which is a moment too short to hit from outside.
//!
//! It watches the client's connections through Semel's internals. A service needs nothing like it.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use async_trait::async_trait;
use semel::ClientBuilder;
use semel_client::internal::{Address, Connector, Transport, environment, with_environment};
use semel_protocol::ApiKey;
use tokio::io::{AsyncWrite, WriteHalf};
use tokio::sync::Notify;

#[derive(Clone, Default)]
pub struct Tripwire {
    /// The kind of request that it waits for, once it is armed.
    awaited: Arc<Mutex<Option<ApiKey>>>,
    tripped: Arc<Notify>,
}

impl Tripwire {
    pub fn lay(&self, builder: ClientBuilder) -> ClientBuilder {
        let outer = environment(&builder).clone();
        let connector = Watched { inner: outer.connector().clone(), tripwire: self.clone() };
        with_environment(builder, outer.with_connector(Arc::new(connector)))
    }

    /// The next transaction that writes a record will never be ended.
    pub fn arm(&self) {
        *self.awaited.lock().unwrap() = Some(ApiKey::Produce);
    }

    pub async fn tripped(&self) {
        self.tripped.notified().await;
    }

    /// The client starts a new write for each request, whose kind follows its four bytes of size.
    fn lets_pass(&self, write: &[u8]) -> bool {
        let mut awaited = self.awaited.lock().unwrap();
        match awaited.filter(|key| write.get(4..6) == Some(&(*key as i16).to_be_bytes())) {
            None => true,
            Some(ApiKey::EndTxn) => {
                self.tripped.notify_one();
                false
            }
            Some(_) => {
                *awaited = Some(ApiKey::EndTxn);
                true
            }
        }
    }
}

struct Watched<T> {
    inner: T,
    tripwire: Tripwire,
}

#[async_trait]
impl Connector for Watched<Arc<dyn Connector>> {
    async fn connect(&self, address: &Address) -> io::Result<Box<dyn Transport>> {
        let (reader, inner) = tokio::io::split(self.inner.connect(address).await?);
        Ok(Box::new(tokio::io::join(reader, Watched { inner, tripwire: self.tripwire.clone() })))
    }
}

impl AsyncWrite for Watched<WriteHalf<Box<dyn Transport>>> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.tripwire.lets_pass(bytes) {
            Pin::new(&mut self.inner).poll_write(context, bytes)
        } else {
            Poll::Pending
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}
