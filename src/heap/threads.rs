//! Hands caches to threads, and takes them back.

use super::Heap;
use super::cache::{Cache, Local};
use super::geometry::{CACHE_CHUNK, CACHE_CHUNKS};
use super::slab::{Id, Slab, Stack};
use super::tuning::ORPHAN_CHECKS;
use crate::os::{Os, blank};
use crate::sync::{AtomicUsize, Relaxed};

pub struct Threads {
    slab: Slab<Cache, CACHE_CHUNK, CACHE_CHUNKS>,
    /// Empty caches that no thread owns.
    spare: Stack,
    /// The next cache to check for a dead owner.
    next_check: AtomicUsize,
}
blank!(Threads {
    slab,
    spare,
    next_check
});

impl Threads {
    const NO_OWNER: u64 = 0;

    /// Every cache, owned or not.
    pub fn caches(&self) -> impl Iterator<Item = &Cache> {
        self.slab.iter().map(|(_, cache)| cache)
    }

    /// Takes over a cache whose thread died without releasing it, if one of the next few is such.
    ///
    /// That happens when a thread's first call comes in the last round of its key destructors.
    fn adopt(&self, os: &impl Os) -> Option<Id> {
        let len = self.slab.len();
        (0..ORPHAN_CHECKS.min(len)).find_map(|_| {
            let (id, cache) = self.slab.nth(self.next_check.fetch_add(1, Relaxed) % len)?;
            let owner = cache.owner.load(Relaxed);
            // The kernel orders the dead thread's last write before its answer.
            let is_orphan = owner != Self::NO_OWNER && os.has_exited(owner);
            (is_orphan
                && cache
                    .owner
                    .compare_exchange(owner, Self::NO_OWNER, Relaxed, Relaxed)
                    .is_ok())
            .then_some(id)
        })
    }
}

impl<O: Os> Heap<O> {
    /// A cache for the calling thread. It is for the caller to open its fast paths.
    pub fn acquire_cache(&self) -> Option<Local<'_>> {
        let (threads, os) = (&self.threads, &self.pool.os);
        let id = threads
            .slab
            .pop(&threads.spare)
            .or_else(|| threads.adopt(os))
            .or_else(|| threads.slab.add(os))?;
        // SAFETY: each of the three ways makes the cache this thread's.
        let local = unsafe { Local::new(threads.slab.get(id)) };
        local.cache().owner.store(os.current_thread(), Relaxed);
        // Only an orphan has anything in its bins.
        self.flush_bins(local);
        local.reset(id);
        self.free_list.open_shard(local.shard());
        Some(local)
    }

    /// Empties a cache and keeps it for the next thread.
    ///
    /// # Safety
    ///
    /// `local` is this heap's, and no copy of it is used again.
    pub unsafe fn release_cache(&self, local: Local<'_>) {
        self.flush_bins(local);
        self.empty_stash(local.cache());
        local.cache().owner.store(Threads::NO_OWNER, Relaxed);
        local
            .id()
            .into_iter()
            .for_each(|id| self.threads.slab.push(&self.threads.spare, id));
    }

    /// Opens or closes every cache's fast paths.
    pub fn set_caches_open(&self, open: bool) {
        self.threads.caches().for_each(|cache| cache.set_open(open));
    }

    /// Tidies up in the child of a fork, whose one thread has the cache `local`.
    ///
    /// The heap is whole as it is: to it, the other threads have merely stopped. What they held in
    /// their hands stays lost, and so do their bins, which they may have been halfway through changing.
    pub fn after_fork(&self, local: Option<Local<'_>>) {
        for cache in self.threads.caches() {
            cache.owner.store(Threads::NO_OWNER, Relaxed);
            self.empty_stash(cache);
        }
        if let Some(local) = local {
            local
                .cache()
                .owner
                .store(self.pool.os.current_thread(), Relaxed);
        }
        self.pool.moves.forget_movers();
        // Until the child lets go of these pages, each write to them by the parent makes a copy,
        // in small pages.
        self.pool.purge_idle(usize::MAX);
        self.reclaimer.reset();
        self.note_growth();
        // With empty bins, the child's very next allocation takes a slow path and starts its reclaimer.
        if let Some(local) = local.filter(|_| self.reclaimer.is_due()) {
            self.flush_bins(local);
        }
    }
}
