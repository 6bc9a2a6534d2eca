//! The handle that applications send through.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use semel_client::internal::{ErrorExt, check_topic_name};
use semel_client::{Client, Error, ErrorKind, Record};
use tokio::task::coop::consume_budget;
use tokio::time::{Instant, timeout_at};

use crate::accumulator::{Accumulator, Draft, Refusal, Ticket, topic_not_found};
use crate::builder::ProducerBuilder;
use crate::delivery::Delivery;
use crate::shared::Shared;

/// Writes records to Kafka, each once and in order. Clones are cheap, and share their batches and connections.
///
/// Sending has two steps, so that many records can be on their way at once: [`send`](Self::send) queues a record, and
/// the [`Delivery`] that it returns awaits the acknowledgement.
///
/// When the last clone is dropped, queued records are still sent for as long as the runtime lives. Call
/// [`close`](Self::close) before the program ends.
///
/// ```no_run
/// # use semel_client::{Client, Error, Record};
/// # use semel_producer::Producer;
/// # async fn example(client: Client) -> Result<(), Error> {
/// let producer = Producer::builder(&client).build().await?;
/// let delivery = producer.send(Record::to("orders").key("o-17").value("paid")).await?;
/// println!("written to partition {}", delivery.await?.partition());
/// producer.close().await
/// # }
/// ```
#[derive(Clone)]
pub struct Producer(Arc<Handle>);

/// Closes the producer when the last clone goes.
struct Handle(Arc<Shared>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.update(Accumulator::close);
    }
}

impl Producer {
    /// Starts from the default settings.
    pub fn builder(client: &Client) -> ProducerBuilder {
        ProducerBuilder::new(client)
    }

    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self(Arc::new(Handle(shared)))
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.0.0
    }

    /// Queues a record. In its partition, it precedes every record whose `send` begins after this one has returned.
    ///
    /// It waits, for up to [`max_block`](ProducerBuilder::max_block), while its topic is looked up or the producer's
    /// memory is full. Those who wait for memory are served in order. After an error the record is not queued.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: a future that is dropped before it returns has queued nothing.
    pub async fn send(&self, record: Record<'_>) -> Result<Delivery, Error> {
        self.send_borrowed(&record).await
    }

    #[inline]
    pub(crate) async fn send_borrowed(&self, record: &Record<'_>) -> Result<Delivery, Error> {
        // A loop of sends that never wait must still let other tasks run.
        consume_budget().await;
        let shared = self.shared();
        let mut draft = Draft::check(record, &shared.settings, shared.cluster.environment())?;
        match shared.update(|accumulator| accumulator.append(&mut draft, None)) {
            Ok(delivery) => Ok(delivery),
            // Boxed, to keep the future small in the usual case.
            Err(refusal) => Box::pin(self.wait_and_append(draft, refusal)).await,
        }
    }

    /// Queues a record without waiting, or fails with [`ErrorKind::Full`] if the producer's memory is full.
    ///
    /// If the topic has not been looked up yet and turns out to be missing, it is the delivery that fails.
    pub fn try_send(&self, record: &Record<'_>) -> Result<Delivery, Error> {
        let shared = self.shared();
        let mut draft = Draft::check(record, &shared.settings, shared.cluster.environment())?;
        shared.update(|accumulator| match accumulator.append(&mut draft, None) {
            Err(Refusal::UnknownTopic) => {
                check_topic_name(record.topic())?;
                accumulator.park(&draft).ok_or_else(|| Refusal::NoMemory.into_error())
            }
            Err(Refusal::UnknownPartition(error)) => {
                drop(accumulator.inquire(record.topic()));
                Err(error)
            }
            appended => appended.map_err(Refusal::into_error),
        })
    }

    /// Sends what is queued without lingering, and waits until all of it is acknowledged or has failed.
    ///
    /// It fails if any queued record has failed since the last flush on any clone, so `Ok` means that none was lost.
    ///
    /// # Cancel safety
    ///
    /// Cancel safe: the records are still sent, and the next flush reports their failures.
    pub async fn flush(&self) -> Result<(), Error> {
        let (settled, at_start) = self.shared().update(Accumulator::begin_flush);
        // An error here means that the driver has stopped. It has counted what it left unsettled as failed.
        let _ = settled.await;
        self.shared().update(|accumulator| accumulator.flushes.report(at_start))
    }

    /// Refuses further records from every clone, and [flushes](Self::flush).
    ///
    /// # Cancel safety
    ///
    /// Once polled, the producer is closed, and sends what is queued in the background. Dropping the future loses the
    /// wait and the result.
    pub async fn close(self) -> Result<(), Error> {
        self.shared().update(Accumulator::close);
        self.flush().await
    }

    async fn wait_and_append(&self, mut draft: Draft<'_>, mut refusal: Refusal) -> Result<Delivery, Error> {
        let (shared, topic) = (self.shared(), draft.record.topic());
        let max_block = shared.settings.max_block;
        let deadline = Instant::now() + max_block;
        let (mut looked_up, mut last_failure) = (false, None);
        loop {
            match refusal {
                Refusal::Final(error) => return Err(error),
                Refusal::UnknownPartition(error) if looked_up => return Err(error),
                Refusal::UnknownTopic | Refusal::UnknownPartition(_) => {
                    check_topic_name(topic)?;
                    match timeout_at(deadline, shared.update(|accumulator| accumulator.inquire(topic))).await {
                        Ok(Ok(Err(error))) if error.kind() == ErrorKind::Unavailable => last_failure = Some(error),
                        Ok(Ok(Err(error))) => return Err(error),
                        Ok(_) => looked_up = true,
                        Err(_) => return Err(topic_not_found(topic, max_block, last_failure)),
                    }
                }
                Refusal::NoMemory => {}
            }
            match timeout_at(deadline, append_in_turn(shared, &mut draft)).await {
                Ok(Ok(delivery)) => return Ok(delivery),
                Ok(Err(next)) => refusal = next,
                Err(_) => return Err(self.no_room(topic)),
            }
        }
    }

    fn no_room(&self, topic: &str) -> Error {
        let settings = &self.shared().settings;
        let (waited, bytes) = (settings.max_block, settings.buffer_memory);
        let message = format!(
            "a record for {topic:?} found no room in {waited:?}: unacknowledged batches fill buffer_memory, {bytes} bytes"
        );
        match self.shared().update(|accumulator| accumulator.latest_trouble.clone()) {
            Some(cause) => cause.becomes(ErrorKind::Unavailable, message),
            None => Error::new(ErrorKind::Unavailable, message),
        }
    }
}

/// Appends the record, waiting in line for as long as there is no memory for it.
async fn append_in_turn(shared: &Shared, draft: &mut Draft<'_>) -> Result<Delivery, Refusal> {
    struct Place<'a>(&'a Shared, Option<Ticket>);

    impl Drop for Place<'_> {
        fn drop(&mut self) {
            if let Some(ticket) = self.1 {
                self.0.update(|accumulator| accumulator.line.leave(ticket));
            }
        }
    }

    let Place(_, ticket) = &mut Place(shared, None);
    poll_fn(|context| {
        shared.update(|accumulator| match accumulator.append(draft, *ticket) {
            Err(Refusal::NoMemory) => {
                // Lingering batches may be what holds the memory.
                accumulator.rouse_driver |= accumulator.line.is_empty();
                *ticket = Some(accumulator.line.wait(*ticket, draft.size, context.waker()));
                Poll::Pending
            }
            appended => Poll::Ready(appended),
        })
    })
    .await
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Producer").field(&self.shared().settings).finish()
    }
}
