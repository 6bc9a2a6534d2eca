//! The group coordinator: its table of groups, and their timers.

mod classic;
mod member;
mod rebalance;

use semel_protocol::{BrokerId, ErrorCode};

pub(crate) use self::classic::{ClassicGroup, Stage, Sync};
pub(crate) use self::member::{Answer, Identity, Joined, Member, Profile, Protocol, Subscriber, Synced};
pub(crate) use self::rebalance::Join;
use super::{Model, Timer};
use crate::time::Time;

impl Model {
    /// The checks that open every request about membership.
    pub fn check_group_request(&self, id: &str, asked: BrokerId) -> Result<(), ErrorCode> {
        if id.is_empty() {
            return Err(ErrorCode::INVALID_GROUP_ID);
        }
        self.group_coordinators.check(id, asked)
    }

    pub fn ensure_group(&mut self, id: &str) {
        if !self.groups.contains_key(id) {
            self.groups.insert(id.to_owned(), ClassicGroup::default());
        }
    }

    /// Changes a group, and lets it act on the change. `None` if there is no such group.
    pub fn update_group<T>(&mut self, id: &str, change: impl FnOnce(&mut ClassicGroup, Time) -> T) -> Option<T> {
        let group = self.groups.get_mut(id)?;
        let result = change(group, self.now);
        self.timers.set(Timer::Group(id.to_owned()), group.advance(self.now));
        self.group_answers.extend(group.answers.drain(..));
        Some(result)
    }
}
