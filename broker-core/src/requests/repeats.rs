//! Kafka refuses what a request names more than once.

use std::collections::BTreeSet;

use semel_protocol::ErrorCode;

use crate::model::Refusal;

pub(super) struct Repeats<K>(BTreeSet<K>);

impl<K: Ord> Repeats<K> {
    /// Leaves the first item with each key, since a repeated one is answered once.
    pub fn take_from<T>(items: &mut Vec<T>, key: impl Fn(&T) -> K) -> Self {
        let (mut seen, mut repeated) = (BTreeSet::new(), BTreeSet::new());
        items.retain(|item| {
            let earlier = seen.replace(key(item));
            let is_first = earlier.is_none();
            repeated.extend(earlier);
            is_first
        });
        Self(repeated)
    }

    pub fn check(&self, key: &K) -> Result<(), Refusal> {
        if self.0.contains(key) {
            return Err(Refusal::new(ErrorCode::INVALID_REQUEST, "the request names it more than once"));
        }
        Ok(())
    }
}
