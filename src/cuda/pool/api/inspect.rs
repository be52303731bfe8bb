//! A pool's counters, its map, and a check of its books.

use super::{Books, Pool, Shared};
use crate::cuda::pool::stats::{PoolStats, Segment};
use crate::storage::Usage;

impl Shared {
    /// All zero in a forked child.
    fn stats(&self) -> PoolStats {
        let of =
            |books: &Books| PoolStats { use_waits: books.uses.waits(), ..books.placer.stats() };
        let each = self.with_regions().filter_map(|pool| Some(of(&*pool.lock().ok()?)));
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

    pub(super) fn usage(&self) -> Usage {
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

    /// A number that changes whenever the pool has grown or shrunk. It takes no lock.
    #[doc(hidden)]
    #[inline]
    pub fn generation(&self) -> u64 {
        self.0.ledger.generation()
    }

    /// What the pool holds for blocks of up to 1 MiB, and for larger ones. Without virtual memory
    /// management, all of it counts as the second.
    #[doc(hidden)]
    pub fn resident_by_size(&self) -> [usize; 2] {
        let each =
            self.0.with_regions().filter_map(|it| Some(it.lock().ok()?.placer.resident_by_zone()));
        each.fold([0; 2], |sum, region| [sum[0] + region[0], sum[1] + region[1]])
    }

    /// Every mapped byte, in address order.
    #[doc(hidden)]
    pub fn segments(&self) -> Vec<Segment> {
        let resumed = self.0.with_regions().filter(|pool| !pool.regions.is_paused());
        let each = resumed.filter_map(|pool| Some(pool.lock().ok()?.placer.segments()));
        let mut segments = Vec::from_iter(each.flatten());
        segments.sort_unstable_by_key(|segment| segment.address);
        segments
    }

    /// How many timelines, joins and uses the pool remembers. For tests.
    #[doc(hidden)]
    pub fn records(&self) -> usize {
        let Books { placer, uses } = &*self.0.lock().expect("the process has not forked");
        placer.timelines().open_count() + placer.timelines().join_count() + uses.entries().count()
    }

    /// Panics unless the pool's books balance. For tests and fuzzers.
    #[doc(hidden)]
    pub fn check(&self) {
        let Books { placer, uses } = &*self.0.lock().expect("the process has not forked");
        placer.check(uses.entries());
    }
}
