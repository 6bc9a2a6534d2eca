//! What a producer's handles and its driver share.

use std::sync::Arc;

use parking_lot::Mutex;
use semel_client::internal::Cluster;
use tokio::sync::Notify;

use crate::accumulator::Accumulator;
use crate::settings::Settings;

pub(crate) struct Shared {
    pub cluster: Cluster,
    pub settings: Arc<Settings>,
    pub accumulator: Mutex<Accumulator>,
    pub work: Notify,
}

impl Shared {
    pub fn new(cluster: Cluster, settings: Settings) -> Self {
        let settings = Arc::new(settings);
        let accumulator = Mutex::new(Accumulator::new(settings.clone(), cluster.environment().fork_generator()));
        Self { cluster, settings, accumulator, work: Notify::new() }
    }

    /// Changes the accumulator, and then rouses the driver if that gave it work.
    #[inline]
    pub fn update<T>(&self, change: impl FnOnce(&mut Accumulator) -> T) -> T {
        let mut accumulator = self.accumulator.lock();
        let result = change(&mut accumulator);
        let rouse = std::mem::take(&mut accumulator.rouse_driver);
        drop(accumulator);
        if rouse {
            self.work.notify_one();
        }
        result
    }
}
