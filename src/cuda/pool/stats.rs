//! A pool's counters.

use core::ptr;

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
        let resident = self.backing.reserved - self.backing.paused;
        let live = live.min(resident);
        PoolStats {
            live,
            cached: resident - live,
            resident,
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
        let each = self.with_regions().filter_map(|pool| Some(pool.lock().ok()?.stats()));
        let sum = |sum: PoolStats, region: PoolStats| PoolStats {
            live: sum.live + region.live,
            cached: sum.cached + region.cached,
            resident: sum.resident + region.resident,
            peak: self.ledger.peak(),
            driver_calls: sum.driver_calls + region.driver_calls,
            stream_waits: sum.stream_waits + region.stream_waits,
            use_waits: sum.use_waits + region.use_waits,
            moves: sum.moves + region.moves,
        };
        each.reduce(sum).unwrap_or_default()
    }

    pub fn usage(&self) -> Usage {
        let stats = self.stats();
        Usage::new(stats.live, stats.cached)
    }
}

impl Pool {
    /// The counters, which include the pool's [regions](Self::region) unless they are paused. While other
    /// threads allocate and free, `live` and `cached` are approximate.
    pub fn stats(&self) -> PoolStats {
        self.0.stats()
    }

    /// A number that changes whenever the pool has grown, shrunk or moved memory. It takes no lock.
    #[doc(hidden)]
    #[inline]
    pub fn generation(&self) -> u64 {
        self.0.ledger.generation()
    }

    /// What the pool holds for blocks of up to 1 MiB, and for larger ones. Without virtual memory
    /// management, all of it counts as the second.
    #[doc(hidden)]
    pub fn resident_by_size(&self) -> [usize; 2] {
        let (mut small, mut all) = (0, 0);
        for state in self.0.with_regions().filter_map(|pool| pool.lock().ok()) {
            let units = state.backing.units_in(state.small_addresses.clone());
            let handles = units.filter_map(|unit| state.backing.handle_at(unit.start));
            small += handles.map(|(_, handle)| handle.size()).sum::<usize>();
            all += state.backing.reserved - state.backing.paused;
        }
        [small, all - small]
    }
}
