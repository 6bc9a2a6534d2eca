//! Taking messages from a consumer.

use semel::{Consumer, Message};

use super::{seconds, timeout};

/// The next `count` messages.
pub async fn receive(consumer: &mut Consumer, count: usize) -> Vec<Message> {
    let mut messages = Vec::new();
    while messages.len() < count {
        let Ok(message) = timeout(seconds(100), consumer.recv()).await else {
            panic!("{count} messages were expected, but only these came: {:?}", values(&messages));
        };
        messages.push(message.unwrap());
    }
    messages
}

/// Fails if a message or an error comes within a second.
pub async fn assert_silent(consumer: &mut Consumer) {
    if let Ok(outcome) = timeout(seconds(1), consumer.recv()).await {
        panic!("nothing was expected, but this came: {outcome:?}");
    }
}

/// The messages' values, as text.
pub fn values(messages: &[Message]) -> Vec<String> {
    messages.iter().map(|message| String::from_utf8_lossy(message.value().unwrap_or_default()).into_owned()).collect()
}
