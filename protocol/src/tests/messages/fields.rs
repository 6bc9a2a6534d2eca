//! Reads `Debug` output into paths and values, so that two crates' structs can be compared by field name.

use std::collections::BTreeMap;
use std::fmt::Debug;

/// Paths such as `.topics[0].name?`, where `?` is the inside of a `Some`, and what is there.
pub type Fields = BTreeMap<String, String>;

pub fn fields_of(message: &impl Debug) -> Fields {
    let text = format!("{message:?}");
    let mut parser = Parser { rest: &text, fields: Fields::new() };
    parser.value(String::new());
    assert_eq!(parser.rest, "");
    parser.fields
}

struct Parser<'a> {
    rest: &'a str,
    fields: Fields,
}

impl<'a> Parser<'a> {
    fn value(&mut self, path: String) {
        if self.eat("{}") {
            // The oracle's unknown tagged fields. One that is not empty fails to parse.
        } else if self.eat("[") {
            let len = self.items("]", |parser, index| parser.value(format!("{path}[{index}]")));
            self.fields.insert(path, format!("{len} items"));
        } else if self.rest.starts_with('"') || self.rest.starts_with("b\"") {
            let text = self.quoted();
            self.fields.insert(path, text.to_owned());
        } else {
            self.named(path);
        }
    }

    fn named(&mut self, path: String) {
        self.eat("error code ");
        let word = self.word();
        if self.eat(" { ") {
            self.items(" }", |parser, _| {
                let name = parser.word();
                assert!(parser.eat(": "), "no field at {}", parser.rest);
                parser.value(format!("{path}.{name}"));
            });
        } else if self.eat("(") {
            // Newtypes differ between the crates, but what may be null must not.
            self.value(if word == "Some" { path + "?" } else { path });
            assert!(self.eat(")"));
        } else {
            self.fields.insert(path, as_number(word));
        }
    }

    fn items(&mut self, close: &str, mut item: impl FnMut(&mut Self, usize)) -> usize {
        let mut len = 0;
        while !self.eat(close) {
            assert!(len == 0 || self.eat(", "), "no item at {}", self.rest);
            item(self, len);
            len += 1;
        }
        len
    }

    fn quoted(&mut self) -> &'a str {
        let bytes = self.rest.as_bytes();
        let mut end = self.rest.find('"').unwrap() + 1;
        while bytes[end] != b'"' {
            end += if bytes[end] == b'\\' { 2 } else { 1 };
        }
        self.take(end + 1)
    }

    fn word(&mut self) -> &'a str {
        self.take(self.rest.find(|c: char| !c.is_alphanumeric() && c != '_' && c != '-').unwrap_or(self.rest.len()))
    }

    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        taken
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }
}

/// Semel prints the default error code by name, and the oracle prints a UUID in hexadecimal.
fn as_number(word: &str) -> String {
    match word {
        "NONE" => "0".to_owned(),
        uuid if uuid.matches('-').count() == 4 => u128::from_str_radix(&uuid.replace('-', ""), 16).unwrap().to_string(),
        _ => word.to_owned(),
    }
}

#[test]
fn fields_are_found_at_every_depth() {
    use crate::messages::{MetadataRequest, MetadataRequestTopic};

    let topic =
        |id, name: Option<&str>| MetadataRequestTopic { topic_id: crate::TopicId(id), name: name.map(Into::into) };
    let topics = Some(vec![topic(7, Some("a\", b")), topic(8, None)]);
    let expected = [
        (".allow_auto_topic_creation", "true"),
        (".include_cluster_authorized_operations", "false"),
        (".include_topic_authorized_operations", "false"),
        (".topics?", "2 items"),
        (".topics?[0].name?", r#""a\", b""#),
        (".topics?[0].topic_id", "7"),
        (".topics?[1].name", "None"),
        (".topics?[1].topic_id", "8"),
    ];
    let expected = Fields::from(expected.map(|(path, value)| (path.to_owned(), value.to_owned())));
    assert_eq!(fields_of(&MetadataRequest { topics, ..MetadataRequest::default() }), expected);
}
