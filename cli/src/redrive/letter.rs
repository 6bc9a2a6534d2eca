//! Reading a dead letter's headers, which follow Spring Kafka's conventions.

use std::collections::BTreeMap;

use semel::{Message, Record};

const PREFIX: &[u8] = b"kafka_dlt-";

pub struct DeadLetter<'a> {
    message: &'a Message,
    pub topic: &'a str,
}

impl<'a> DeadLetter<'a> {
    /// `None` if the record does not say where it came from.
    pub fn of(message: &'a Message) -> Option<Self> {
        Some(Self { message, topic: str::from_utf8(message.header("kafka_dlt-original-topic")?).ok()? })
    }

    pub fn cause(&self) -> &'a [u8] {
        self.message.header("kafka_dlt-exception-message").unwrap_or_default()
    }

    /// The record as it was before it was set aside, for a topic that has `partitions`.
    ///
    /// Its timestamp is new. Under an old one, retention could delete it unread, and Kafka would forget its producer.
    pub fn original(&self, partitions: usize) -> Record<'a> {
        let message = self.message;
        // A record that was set aside twice has each of these twice, and goes back one step.
        let ours = message.headers().enumerate().filter(|(_, (name, _))| name.starts_with(PREFIX));
        let last_added = BTreeMap::from_iter(ours.map(|(index, (name, _))| (name, index)));
        let own = message.headers().enumerate().filter(|(index, (name, _))| last_added.get(name) != Some(index));
        let record = Record::to(self.topic).key(message.key()).value(message.value());
        let record = own.fold(record, |record, (_, (name, value))| record.header(String::from_utf8_lossy(name), value));
        // That is where its key belongs, whichever partitioner put it there.
        let partition = message.header("kafka_dlt-original-partition").and_then(|bytes| bytes.try_into().ok());
        match partition.map(i32::from_be_bytes) {
            Some(number) if usize::try_from(number).is_ok_and(|number| number < partitions) => record.partition(number),
            _ => record,
        }
    }
}
