//! How records are printed.

use clap::Args;
use semel::Message;
use serde::{Serialize, Serializer};

use crate::flags::delimiter;
use crate::output::{self, JsonBytes};
use crate::text::escape;

#[derive(Args)]
pub struct Format {
    /// Print each key, and then this, before the value. \t is a tab
    #[arg(short = 'K', long, value_name = "TEXT", value_parser = delimiter, allow_hyphen_values = true)]
    key_delimiter: Option<String>,
    /// Print each record as one line of JSON, with all its fields
    #[arg(short = 'J', long, conflicts_with = "key_delimiter")]
    json: bool,
}

impl Format {
    /// A line for each message. Only a terminal gets escapes: a pipe or a file gets the bytes as they are.
    pub fn lines(&self, messages: &[Message], for_terminal: bool) -> anyhow::Result<Vec<u8>> {
        let size = messages.iter().map(|message| message.value().map_or(0, <[u8]>::len) + 1).sum();
        let mut lines = Vec::with_capacity(size);
        let field = |lines: &mut Vec<u8>, bytes: Option<&[u8]>| match bytes.unwrap_or_default() {
            bytes if for_terminal => lines.extend_from_slice(escape(bytes).as_bytes()),
            bytes => lines.extend_from_slice(bytes),
        };
        for message in messages {
            if self.json {
                output::append_json(&mut lines, &Fields::of(message))?;
                continue;
            }
            if let Some(delimiter) = &self.key_delimiter {
                field(&mut lines, message.key());
                lines.extend_from_slice(delimiter.as_bytes());
            }
            field(&mut lines, message.value());
            lines.push(b'\n');
        }
        Ok(lines)
    }
}

#[derive(Serialize)]
struct Fields<'a> {
    topic: &'a str,
    partition: i32,
    offset: i64,
    timestamp: i64,
    key: Option<JsonBytes<'a>>,
    value: Option<JsonBytes<'a>>,
    #[serde(serialize_with = "headers")]
    headers: &'a Message,
}

#[derive(Serialize)]
struct Header<'a> {
    name: JsonBytes<'a>,
    value: Option<JsonBytes<'a>>,
}

impl<'a> Fields<'a> {
    fn of(message: &'a Message) -> Self {
        Self {
            topic: message.topic(),
            partition: message.partition(),
            offset: message.offset().0,
            timestamp: message.timestamp().as_millis(),
            key: message.key().map(JsonBytes),
            value: message.value().map(JsonBytes),
            headers: message,
        }
    }
}

fn headers<S: Serializer>(message: &Message, serializer: S) -> Result<S::Ok, S::Error> {
    let header = |(name, value): (_, Option<_>)| Header { name: JsonBytes(name), value: value.map(JsonBytes) };
    serializer.collect_seq(message.headers().map(header))
}
