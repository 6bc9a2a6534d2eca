//! Faults of the connections between the service and its servers.

use std::ops::Range;

use anyhow::Result;
use fastrand::Rng;
use futures::future::try_join_all;
use tokio::time::sleep;

use crate::proxy::{Proxy, Trouble};
use crate::schedule::{Target, announce, seconds};
use crate::site::Site;

pub struct Network {
    brokers: Vec<Proxy>,
    database: Proxy,
}

#[derive(Clone, Copy, Debug)]
pub enum Route {
    OneBroker,
    AllBrokers,
    Database,
}

impl Network {
    pub async fn start(site: &Site) -> Result<Self> {
        let brokers = try_join_all(site.proxied_ports.iter().copied().map(Proxy::start)).await?;
        Ok(Self { brokers, database: Proxy::start(site.database.get_port()).await? })
    }
}

impl Target for Network {
    type Fault = (Trouble, Route);

    const FAULTS: &[Self::Fault] = &[
        (Trouble::Cut, Route::OneBroker),
        (Trouble::Cut, Route::AllBrokers),
        (Trouble::Cut, Route::Database),
        (Trouble::Silence, Route::OneBroker),
        (Trouble::Silence, Route::Database),
        (Trouble::LostReplies, Route::AllBrokers),
        (Trouble::LostReplies, Route::Database),
        (Trouble::LateRequests, Route::AllBrokers),
        (Trouble::LateRequests, Route::Database),
    ];
    const CALM: Range<u64> = 3..9;

    async fn strike(&mut self, (trouble, route): Self::Fault, rng: &mut Rng) -> Result<()> {
        let proxies = match route {
            Route::OneBroker => vec![&self.brokers[rng.usize(..self.brokers.len())]],
            Route::AllBrokers => self.brokers.iter().collect(),
            Route::Database => vec![&self.database],
        };
        let duration = seconds(rng, if trouble == Trouble::Silence { 2..8 } else { 1..3 });
        announce(format_args!("{trouble:?} on the way to {route:?}, for {duration:.1?}"));
        proxies.iter().for_each(|proxy| proxy.set(Some(trouble)));
        sleep(duration).await;
        proxies.iter().for_each(|proxy| proxy.set(None));
        Ok(())
    }
}
