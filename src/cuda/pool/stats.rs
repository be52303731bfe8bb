//! A pool's counters.

use core::ptr;

use super::state::State;
use super::{Pool, Shared};
use crate::storage::Usage;
use crate::sync::Relaxed;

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
    /// How often a stream was made to wait for another that had used the same live block.
    pub use_waits: u64,
    /// How many handles of idle memory were moved to other addresses.
    pub moves: u64,
}

impl State {
    fn stats(&self) -> PoolStats {
        let mut caches: Vec<_> = self.order.ids().filter_map(|lane| self.cache_of(lane)).collect();
        caches.sort_unstable_by_key(|&cache| ptr::from_ref(cache));
        caches.dedup_by_key(|cache| ptr::from_ref(*cache));
        let in_caches = caches.iter().map(|cache| cache.bytes(&self.tickets));
        let live = in_caches.fold(self.taken, usize::saturating_sub);
        PoolStats {
            live,
            cached: self.backing.reserved - live,
            resident: self.backing.reserved,
            peak: self.backing.peak,
            driver_calls: self.backing.calls,
            stream_waits: self.waits,
            use_waits: self.use_waits,
            moves: self.moves,
        }
    }
}

impl Shared {
    /// All zero in a forked child.
    fn stats(&self) -> PoolStats {
        self.lock().map(|state| state.stats()).unwrap_or_default()
    }

    #[inline]
    pub fn publish_driver_calls(&self, state: &State) {
        if self.driver_calls.load(Relaxed) != state.backing.calls {
            self.driver_calls.store(state.backing.calls, Relaxed);
        }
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

    /// A number that changes whenever the pool has grown, shrunk or moved memory. It takes no lock.
    #[doc(hidden)]
    #[inline]
    pub fn generation(&self) -> u64 {
        self.0.driver_calls.load(Relaxed)
    }

    /// What the pool holds for blocks of up to 1 MiB, and for larger ones. Without virtual memory
    /// management, all of it counts as the second.
    #[doc(hidden)]
    pub fn resident_by_size(&self) -> [usize; 2] {
        let Ok(state) = self.0.lock() else {
            return [0; 2];
        };
        let units = state.backing.units_in(state.small_addresses.clone());
        let small = units.map(|unit| (unit.end - unit.start) as usize).sum();
        [small, state.backing.reserved - small]
    }
}
