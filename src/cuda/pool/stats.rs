//! A pool's counters.

use super::state::State;
use super::{Pool, Shared};
use crate::storage::Usage;

/// A pool's counters. Sizes are in bytes, with blocks rounded up to 512.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// In blocks that have not been freed.
    pub live: usize,
    /// Held, and in no live block.
    pub cached: usize,
    /// Held in all, which is what [`Pool::set_limit`] counts: `live + cached`. PyTorch calls it reserved.
    pub resident: usize,
    /// The most that `resident` has been.
    pub peak: usize,
    /// The calls that reserved, made, mapped, unmapped or released memory.
    pub driver_calls: u64,
    /// How often a stream was made to wait for another, so that the pool need not grow.
    pub stream_waits: u64,
    /// How many handles of idle memory were moved to other addresses.
    pub moves: u64,
}

impl State {
    fn stats(&self) -> PoolStats {
        let queues = self.order.ids().filter_map(|lane| self.order[lane].queue());
        let in_caches = queues.map(|queue| queue.cache.bytes(&self.tickets));
        let live = in_caches.fold(self.taken, usize::saturating_sub);
        PoolStats {
            live,
            cached: self.backing.reserved - live,
            resident: self.backing.reserved,
            peak: self.backing.peak,
            driver_calls: self.backing.calls,
            stream_waits: self.waits,
            moves: self.moves,
        }
    }
}

impl Shared {
    /// All zero in a forked child.
    fn stats(&self) -> PoolStats {
        self.lock().map(|state| state.stats()).unwrap_or_default()
    }

    pub fn usage(&self) -> Usage {
        let stats = self.stats();
        Usage::new(stats.live, stats.cached)
    }
}

impl Pool {
    /// The counters. While other threads allocate and free, `live` and `cached` are approximate.
    pub fn stats(&self) -> PoolStats {
        self.0.stats()
    }
}
