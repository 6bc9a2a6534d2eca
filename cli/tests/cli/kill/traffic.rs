//! The writers, the reader, and what each of them saw.

use std::cell::RefCell;
use std::pin::pin;
use std::time::Duration;

use futures::future::join_all;
use semel::testing::{Verdict, check};
use semel::{Client, Consumer, Database, Isolation, Message, Outbox, Record, TopicPartition};
use sqlx::Pool;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

pub const WRITERS: u32 = 8;
pub const PARTITIONS: i32 = 6;
const KEYS: usize = 100;

/// A row's value. They are numbered as they are enqueued, those that will be rolled back too.
type Serial = u64;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub rolled_back_rows: usize,
    /// Transactions that committed after a row with a higher id had reached the reader.
    pub overtaken_commits: usize,
}

#[derive(Default)]
struct History {
    committed: Vec<(usize, Serial)>,
    seen: Vec<(usize, Serial)>,
    issued: Serial,
    highest_seen: Serial,
    tally: Tally,
    is_stopping: bool,
}

pub struct Traffic {
    topic: String,
    /// Held to the end of a transaction, as an application locks the row that its events are about.
    key_locks: Vec<Mutex<()>>,
    history: RefCell<History>,
}

impl Traffic {
    pub fn new(topic: &str) -> Self {
        let key_locks = (0..KEYS).map(|_| Mutex::new(())).collect();
        Self { topic: topic.into(), key_locks, history: RefCell::default() }
    }

    fn with<T>(&self, look: impl FnOnce(&mut History) -> T) -> T {
        look(&mut self.history.borrow_mut())
    }

    pub fn committed(&self) -> usize {
        self.with(|history| history.committed.len())
    }

    pub fn stop_writing(&self) {
        self.with(|history| history.is_stopping = true);
    }

    /// A row of a transaction that was rolled back counts as unexpected.
    pub fn verdict(&self) -> (Verdict, Tally) {
        self.with(|history| (check(history.committed.clone(), history.seen.clone()), history.tally))
    }

    pub async fn write<DB: Database>(&self, pool: &Pool<DB>, outbox: &Outbox<DB>) {
        let writer = async |_| {
            while !self.with(|history| history.is_stopping) {
                self.write_transaction(pool, outbox).await;
                sleep(Duration::from_millis(fastrand::u64(..80))).await;
            }
        };
        join_all((0..WRITERS).map(writer)).await;
    }

    async fn write_transaction<DB: Database>(&self, pool: &Pool<DB>, outbox: &Outbox<DB>) {
        let (key, rows) = (fastrand::usize(..KEYS), fastrand::u64(1..=20));
        let _lock = self.key_locks[key].lock().await;
        let mut transaction = pool.begin().await.unwrap();
        let serials = self.with(|history| {
            history.issued += rows;
            history.issued - rows + 1..=history.issued
        });
        let record = |serial: Serial| Record::to(&self.topic).key(key.to_string()).value(serial.to_string());
        outbox.enqueue_all(&mut transaction, serials.clone().map(record)).await.unwrap();
        let issued_by_now = self.with(|history| history.issued);

        // Some outlast a few batches, and a few a whole takeover.
        match fastrand::u32(..200) {
            0 => sleep(Duration::from_secs(4)).await,
            1..=20 => sleep(Duration::from_millis(fastrand::u64(50..600))).await,
            _ => {}
        }
        if fastrand::u32(..10) == 0 {
            transaction.rollback().await.unwrap();
            return self.with(|history| history.tally.rolled_back_rows += serials.count());
        }
        self.with(|history| history.tally.overtaken_commits += usize::from(history.highest_seen > issued_by_now));
        transaction.commit().await.unwrap();
        self.with(|history| history.committed.extend(serials.map(|serial| (key, serial))));
    }

    /// Reads while `work` runs, and then to the very end of the topic, where a late duplicate would be.
    pub async fn read_during<T>(&self, client: &Client, work: impl Future<Output = T>) -> T {
        let partitions = (0..PARTITIONS).map(|partition| TopicPartition::new(self.topic.as_str(), partition));
        let builder = Consumer::builder(client).assign(partitions).isolation(Isolation::ReadCommitted);
        let (mut reader, mut work) = (builder.build().await.unwrap(), pin!(work));
        let outcome = loop {
            tokio::select! {
                biased;
                outcome = &mut work => break outcome,
                batch = reader.recv_batch() => batch.unwrap().iter().for_each(|message| self.note(message)),
            }
        };
        loop {
            match timeout(Duration::from_secs(3), reader.recv_batch()).await {
                Ok(batch) => batch.unwrap().iter().for_each(|message| self.note(message)),
                Err(_) if reader.lag().await.unwrap().values().all(|lag| *lag == 0) => return outcome,
                Err(_) => {}
            }
        }
    }

    fn note(&self, message: &Message) {
        let number = |bytes: Option<&[u8]>| str::from_utf8(bytes.unwrap()).unwrap().parse::<u64>().unwrap();
        let (key, serial) = (number(message.key()) as usize, number(message.value()));
        self.with(|history| {
            history.seen.push((key, serial));
            history.highest_seen = history.highest_seen.max(serial);
        });
    }
}
