//! The receipts that a partition had when it was loaded, read a page at a time.
//!
//! Behind one stuck record there can be millions. A transaction for each would take hours. Whatever is not found here
//! takes the usual way, so this only ever saves work.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use semel_client::{Error, TopicPartition};
use semel_consumer::Message;

use super::receipts::{RECEIPTS_PER_PAGE, Receipt, Receipts};

#[derive(Default)]
pub(super) struct EarlierReceipts(Mutex<BTreeMap<TopicPartition, Arc<OfPartition>>>);

struct OfPartition {
    /// Just past the last receipt.
    end: i64,
    pages: tokio::sync::Mutex<Pages>,
}

/// The latest page, and the one before it, since handlers run side by side.
#[derive(Default)]
struct Pages {
    receipts: VecDeque<Receipt>,
    read_until: i64,
}

impl EarlierReceipts {
    /// `end` lies just past the partition's last receipt, if it has any.
    pub fn start_over(&self, partition: &TopicPartition, end: Option<i64>) {
        match end {
            Some(end) => {
                self.0.lock().insert(partition.clone(), Arc::new(OfPartition { end, pages: Default::default() }))
            }
            None => self.0.lock().remove(partition),
        };
    }

    /// Frees the pages once the floor has passed them all.
    pub fn note_floor(&self, partition: &TopicPartition, floor: i64) {
        let mut partitions = self.0.lock();
        if partitions.get(partition).is_some_and(|earlier| earlier.end <= floor) {
            partitions.remove(partition);
        }
    }

    /// Returns those of `messages` that are not known to be finished.
    pub async fn pass_over(
        &self,
        receipts: &Receipts,
        partition: &TopicPartition,
        messages: Vec<Message>,
    ) -> Result<Vec<Message>, Error> {
        let earlier = self.0.lock().get(partition).filter(|earlier| messages[0].offset().0 < earlier.end).cloned();
        let Some(earlier) = earlier else { return Ok(messages) };
        let (mut pages, mut finished, mut unfinished) = (earlier.pages.lock().await, Vec::new(), Vec::new());
        for message in messages {
            let receipt = Receipt::of(&message);
            if (pages.read_until..earlier.end).contains(&receipt.offset) {
                pages.read(receipts, partition, receipt.offset).await?;
            }
            match pages.receipts.binary_search_by_key(&receipt.offset, |stored| stored.offset) {
                Ok(index) if !receipt.replaces(pages.receipts[index]) => finished.push(receipt.offset),
                _ => unfinished.push(message),
            }
        }
        receipts.witness.lock().note_receipts(partition, finished);
        Ok(unfinished)
    }
}

impl Pages {
    async fn read(&mut self, receipts: &Receipts, partition: &TopicPartition, from: i64) -> Result<(), Error> {
        let mut session = receipts.begin_reading().await?;
        let page = receipts.in_time(receipts.page(session.sql(), partition, from..i64::MAX)).await?;
        receipts.commit(session).await?;
        self.read_until = page.get(RECEIPTS_PER_PAGE - 1).map_or(i64::MAX, |last| last.offset.saturating_add(1));
        self.receipts.drain(..self.receipts.len().saturating_sub(RECEIPTS_PER_PAGE));
        self.receipts.extend(page);
        Ok(())
    }
}
