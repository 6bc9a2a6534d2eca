//! What an unknown key may have been meant for.

use strsim::normalized_damerau_levenshtein as likeness;

use super::entry::{Origin, misconfigured};
use super::keys::Key;
use crate::error::Error;

/// No key comes near it.
const LONGEST: usize = 100;
const ALIKE: f64 = 0.6;
/// Stricter, since most of an environment is meant for others.
const ALIKE_VARIABLE: f64 = 0.8;

/// From the spelling of a variable to that of a key.
pub(super) fn dotted(name: &str) -> String {
    // The one key with an underscore that is likely to be set.
    name.to_ascii_lowercase().replace(['_', '-'], ".").replace("log.level", "log_level")
}

/// For a variable. One that touches security is never passed over.
pub(super) fn is_meant_as_key(name: &str) -> bool {
    let is_about_security = ["sasl.", "security.", "ssl."].iter().any(|start| name.starts_with(start));
    is_about_security || Key::find(name).is_some() || nearest(name, ALIKE_VARIABLE).is_some()
}

pub(super) fn unknown(name: &str, origin: &Origin) -> Error {
    let is_in_file = matches!(origin, Origin::Line(..));
    let is_spelt_as_key = |byte: u8| byte.is_ascii_lowercase() || b"._-".contains(&byte);
    let may_be_shown = match is_in_file {
        // A stray line may be a piece of a password or of a private key.
        true => name.contains('.') && name.bytes().all(is_spelt_as_key),
        false => !name.contains(['=', ' ']),
    };
    misconfigured(match nearest(&dotted(name), ALIKE) {
        Some(meant) if !name.contains('=') => format!("{name:?}{origin} is no Kafka property; did you mean {meant}?"),
        _ if may_be_shown && name.len() <= LONGEST => format!("{name:?}{origin} is no Kafka property"),
        _ if is_in_file => format!(
            "a line{origin} begins with no Kafka property; a comment begins with #, and a value goes on to the next \
             line only after a backslash"
        ),
        _ => format!("a key{origin} is no Kafka property; give a key and its value apart"),
    })
}

fn nearest(name: &str, least_likeness: f64) -> Option<&'static str> {
    let scored = Key::names().take_while(|_| name.len() <= LONGEST).map(|known| (likeness(name, known), known));
    let alike = scored.filter(|(score, _)| *score >= least_likeness);
    alike.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|(_, known)| known)
}
