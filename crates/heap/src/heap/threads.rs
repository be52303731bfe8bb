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
blank!(Threads { slab, spare, next_check });

/// Bits 0..48: the thread that owns a cache, or zero. Bits 48..64: its owners so far, wrapping, which
/// tells a dead owner from a new one that the kernel has given the same name.
#[derive(Clone, Copy)]
struct Owner(u64);

impl Owner {
    const THREAD: u64 = (1 << 48) - 1;

    fn of(cache: &Cache) -> Self {
        Self(cache.owner.load(Relaxed))
    }

    fn thread(self) -> Option<u64> {
        Some(self.0 & Self::THREAD).filter(|&thread| thread != 0)
    }

    fn followed_by(self, thread: Option<u64>) -> u64 {
        (self.0 | Self::THREAD).wrapping_add(1) | thread.unwrap_or(0)
    }

    /// Records a new owner of a cache that is the caller's to give.
    fn set(cache: &Cache, thread: Option<u64>) {
        cache.owner.store(Self::of(cache).followed_by(thread), Relaxed);
    }
}

impl Threads {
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
            let owner = Owner::of(cache);
            // The kernel orders the dead thread's last write before its answer.
            owner.thread().filter(|&thread| os.has_exited(thread))?;
            cache
                .owner
                .compare_exchange(owner.0, owner.followed_by(None), Relaxed, Relaxed)
                .ok()?;
            Some(id)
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
        Owner::set(local.cache(), Some(os.current_thread()));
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
        Owner::set(local.cache(), None);
        local.id().into_iter().for_each(|id| self.threads.slab.push(&self.threads.spare, id));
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
            Owner::set(cache, None);
            self.empty_stash(cache);
        }
        if let Some(local) = local {
            Owner::set(local.cache(), Some(self.pool.os.current_thread()));
        }
        self.pool.moves.forget_movers();
        self.pool.restore_after_fork();
        // Until the child lets go of these pages, each write to them by the parent makes a copy,
        // in small pages.
        self.pool.purge_idle(usize::MAX);
        self.note_interruption();
        self.postpone_reclaimer(local);
    }
}
