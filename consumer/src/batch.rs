//! Several messages at once.

use std::ops::Deref;
use std::{slice, vec};

use crate::Message;

/// One or more messages, from any of the consumer's partitions. Those of one partition are in order.
///
/// It dereferences to a slice, and can be iterated by reference or by value.
///
/// ```
/// # async fn example(mut consumer: semel_consumer::Consumer) -> Result<(), semel_client::Error> {
/// let batch = consumer.recv_batch().await?;
/// let tombstones = batch.iter().filter(|message| message.value().is_none()).count();
/// println!("{tombstones} of {} are tombstones", batch.len());
/// consumer.commit(&batch).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Batch(pub(crate) Vec<Message>);

impl Deref for Batch {
    type Target = [Message];

    fn deref(&self) -> &[Message] {
        &self.0
    }
}

impl IntoIterator for Batch {
    type Item = Message;
    type IntoIter = vec::IntoIter<Message>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl<'a> IntoIterator for &'a Batch {
    type Item = &'a Message;
    type IntoIter = slice::Iter<'a, Message>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}
