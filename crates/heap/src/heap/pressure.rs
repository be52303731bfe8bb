//! Makes free memory give way to whatever else the process needs.

use super::Heap;
use super::cache::Local;
use super::geometry::PAGE;
use super::pages::Headroom;
use super::tuning::{CONFINED_IDLE_ONE_IN, UNATTENDED_IDLE};
use crate::os::Os;
use crate::sync::Relaxed;

impl<O: Os> Heap<O> {
    /// Ends a call that has freed about `bytes`. Under a limit of the system's, a thread that has
    /// freed a good share of it gives back what is in the way, before it can go on to map as much.
    #[inline]
    pub(super) fn after_free(&self, local: Option<Local<'_>>, bytes: usize) {
        if let Some(limit) = self.pool.ceilings.lowest() {
            self.follow_fall(local, bytes, limit / CONFINED_IDLE_ONE_IN);
        }
    }

    #[inline(never)]
    fn follow_fall(&self, local: Option<Local<'_>>, freed: usize, step: usize) {
        let tally = self.tally_of(local);
        let (live, high) = (tally.live.load(Relaxed), tally.high.load(Relaxed));
        let fall = high.wrapping_sub(live).cast_signed().max(freed.cast_signed()).cast_unsigned();
        if fall / PAGE < step {
            return tally.high.store(live.wrapping_add(fall), Relaxed);
        }
        tally.high.store(live, Relaxed);
        if self.pool.ceilings.is_cgroup_tight(self.pool.budget.resident()) {
            self.yield_to_cgroup();
        }
        if self.pool.crowds_addresses() {
            self.yield_addresses();
        }
    }

    /// Looks at the cgroup, and gives up the idle pages that are in its margin.
    pub(super) fn yield_to_cgroup(&self) -> Option<Headroom> {
        let headroom = self.pool.look_at_cgroup(0)?;
        self.yield_memory(
            PAGE * headroom.surplus(|| self.pool.idle_pages() + self.stashed_pages()),
        );
        Some(headroom)
    }

    /// Gives about `bytes` of idle pages back to the kernel, if there are so many.
    pub fn yield_memory(&self, bytes: usize) {
        let missing = (bytes / PAGE).saturating_sub(self.pool.purge_idle(bytes / PAGE));
        if missing > 0 && self.stashed_pages() > 0 {
            self.empty_caches(None);
            self.pool.purge_idle(missing);
        }
    }

    /// Looks at the limit on addresses, which may have been changed, and keeps clear of it.
    pub fn heed_address_limit(&self) {
        let before = self.pool.ceilings.addresses();
        if self.pool.look_at_addresses() != before && self.pool.crowds_addresses() {
            self.yield_addresses();
        }
    }

    /// For a process that can have no reclaimer: keeps only as much free as glibc might.
    pub fn yield_surplus(&self) {
        let usage = self.usage();
        self.yield_memory((usage.resident - usage.live).saturating_sub(UNATTENDED_IDLE));
    }

    /// Unmaps every free frame, and says whether there was one.
    pub fn yield_addresses(&self) -> bool {
        self.empty_caches(None);
        self.pool.surrender(usize::MAX)
    }

    fn stashed_pages(&self) -> usize {
        self.threads
            .caches()
            .map(|cache| cache.stash.block_pages() + cache.stash.span_pages())
            .sum()
    }
}
