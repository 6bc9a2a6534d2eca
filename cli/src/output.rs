//! Standard output, which carries results and nothing else.

use std::fmt::{self, Display};
use std::io::{self, Write};

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD as BASE64;
use serde_json::{Value, json};
use tabwriter::TabWriter;

use crate::text::{escape, steers_terminal};

/// In characters. A longer cell would widen every row of its table.
const WIDEST_CELL: usize = 80;

/// The pipe was closed, as `head` does. That ends a command without a failure.
#[derive(Debug)]
pub struct ReaderGone;

impl Display for ReaderGone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output was closed")
    }
}

impl std::error::Error for ReaderGone {}

fn written(outcome: io::Result<()>) -> anyhow::Result<()> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderGone.into()),
        outcome => outcome.context("could not write to standard output"),
    }
}

/// Writes the command's own words, unescaped.
pub fn line(text: impl Display) -> anyhow::Result<()> {
    written(writeln!(io::stdout(), "{text}"))
}

/// Writes aligned columns. Every cell is escaped, and all but a row's last are cut short if they are long.
pub fn table<const COLUMNS: usize>(rows: impl IntoIterator<Item = [impl AsRef<[u8]>; COLUMNS]>) -> anyhow::Result<()> {
    let mut table = TabWriter::new(io::stdout().lock());
    for row in rows {
        let mut cells = row.map(escape);
        cells[..COLUMNS - 1].iter_mut().for_each(shorten);
        written(writeln!(table, "{}", cells.join("\t")))?;
    }
    written(table.flush())
}

fn shorten(cell: &mut String) {
    if let Some((end, _)) = cell.char_indices().nth(WIDEST_CELL) {
        cell.replace_range(end.., "...");
    }
}

/// Writes one line of JSON.
pub fn json(value: &Value) -> anyhow::Result<()> {
    // serde_json escapes only the characters that JSON forbids.
    let mut text = String::new();
    for character in value.to_string().chars() {
        if steers_terminal(character) {
            text += &format!("\\u{:04x}", u32::from(character))
        } else {
            text.push(character)
        }
    }
    line(text)
}

/// A string, or `{"base64": "..."}` for bytes that are not UTF-8, as in the outbox's `headers` column.
pub fn bytes_as_json(bytes: &[u8]) -> Value {
    str::from_utf8(bytes).map_or_else(|_| json!({ "base64": BASE64.encode(bytes) }), Value::from)
}

/// Such as `1 row` or `2 rows`.
pub fn count(number: u64, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
