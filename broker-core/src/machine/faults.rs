//! The faults that tests have set, and which of them strike a request.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use semel_protocol::{BrokerId, ErrorCode};

use crate::Api;
use crate::requests::{Call, Injection, Scope, Target};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FaultId(u64);

/// What befalls a request on its way in, or its response on the way out.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mishap {
    Lose,
    Delay(Duration),
    Hold { disconnect: bool },
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Effect {
    Request(Mishap),
    Error { code: ErrorCode, executes: bool },
    Response(Mishap),
    Throttle(Duration),
}

/// Which requests a fault strikes.
#[derive(Clone, Debug)]
pub(crate) struct Selector {
    pub api: Api,
    pub broker: Option<BrokerId>,
    pub client_id: Option<String>,
    pub spared_client_id: Option<String>,
    pub scope: Scope,
    pub skip: usize,
    /// `None` for every request until the fault is lifted.
    pub remaining: Option<usize>,
}

impl Selector {
    fn matches(&self, api: Api, call: &Call, targets: &[Target]) -> bool {
        let is_in_scope = |target: &Target| self.scope.covers(&target.topic, target.partition);
        self.api == api
            && self.broker.is_none_or(|broker| broker == call.broker)
            && self.client_id.as_deref().is_none_or(|id| id == &*call.client_id)
            && self.spared_client_id.as_deref() != Some(&*call.client_id)
            && (self.scope.is_everything() || targets.iter().any(is_in_scope))
    }
}

#[derive(Debug)]
struct Rule {
    id: FaultId,
    selector: Selector,
    effect: Effect,
    hits: Arc<AtomicUsize>,
}

/// All that is to befall one request.
#[derive(Debug, Default)]
pub(super) struct Plan {
    pub request: Option<(FaultId, Mishap)>,
    pub injections: Vec<Injection>,
    pub response: Option<(FaultId, Mishap)>,
    pub throttle: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct Faults {
    rules: Vec<Rule>,
    added: u64,
}

impl Faults {
    pub fn add(&mut self, selector: Selector, effect: Effect, hits: Arc<AtomicUsize>) -> FaultId {
        self.added += 1;
        let id = FaultId(self.added);
        if selector.remaining != Some(0) {
            self.rules.push(Rule { id, selector, effect, hits });
        }
        id
    }

    pub(super) fn remove(&mut self, id: FaultId) {
        self.rules.retain(|rule| rule.id != id);
    }

    pub(super) fn concern(&self, api: Api) -> bool {
        self.rules.iter().any(|rule| rule.selector.api == api)
    }

    /// Standing faults all strike. Counted ones queue, oldest first, unless they aim at different partitions.
    pub(super) fn strike(&mut self, api: Api, call: &Call, targets: &[Target]) -> Option<Plan> {
        let mut plan = None;
        let mut taken: Vec<Scope> = Vec::new();
        for rule in self.rules.iter_mut().filter(|rule| rule.selector.matches(api, call, targets)) {
            let Selector { scope, skip, remaining, .. } = &mut rule.selector;
            if *skip > 0 {
                *skip -= 1;
                continue;
            }
            if let Some(remaining) = remaining {
                if taken.iter().any(|other| other.overlaps(scope)) {
                    continue;
                }
                taken.push(scope.clone());
                *remaining -= 1;
            }
            rule.hits.fetch_add(1, Ordering::Relaxed);
            rule.add_to(plan.get_or_insert_default());
        }
        self.rules.retain(|rule| rule.selector.remaining != Some(0));
        plan
    }
}

impl Rule {
    /// Where two faults conflict, the later one wins.
    fn add_to(&self, plan: &mut Plan) {
        match self.effect {
            Effect::Request(mishap) => plan.request = Some((self.id, mishap)),
            Effect::Response(mishap) => plan.response = Some((self.id, mishap)),
            Effect::Throttle(time) => plan.throttle = time,
            Effect::Error { code, executes } => {
                plan.injections.insert(0, Injection { scope: self.selector.scope.clone(), code, executes });
            }
        }
    }
}
