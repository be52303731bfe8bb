//! Hands caches to threads, and takes them back.

use super::cache::{Cache, Local};
use super::stats::{Figure, ThreadStats};
use crate::geometry::{CACHE_CHUNK, CACHE_CHUNKS};
use crate::os::{Os, blank};
use crate::records::{Id, RecordTable, Stack};
use crate::sync::{AtomicUsize, Relaxed};

pub struct Registry {
    caches: RecordTable<Cache, CACHE_CHUNK, CACHE_CHUNKS>,
    /// Caches that no thread owns.
    spare: Stack,
    /// The next cache to check for a dead owner.
    next_check: AtomicUsize,
    /// The calls made without a cache.
    uncached: ThreadStats,
}
blank!(Registry { caches, spare, next_check, uncached });

/// Bits 0..48: the thread that owns a cache, or zero. Bits 48..64: its owners so far, wrapping, which
/// tells a dead owner from a new one that the kernel has given the same name.
#[derive(Clone, Copy)]
struct Owner(u64);

impl Owner {
    const THREAD: u64 = (1 << 48) - 1;

    fn of(cache: &Cache) -> Self {
        Self(cache.owner().load(Relaxed))
    }

    fn thread(self) -> Option<u64> {
        Some(self.0 & Self::THREAD).filter(|&thread| thread != 0)
    }

    fn followed_by(self, thread: Option<u64>) -> u64 {
        (self.0 | Self::THREAD).wrapping_add(1) | thread.unwrap_or(0)
    }

    /// Records a new owner of a cache that is the caller's to give.
    fn set(cache: &Cache, thread: Option<u64>) {
        cache.owner().store(Self::of(cache).followed_by(thread), Relaxed);
    }
}

impl Registry {
    /// Every cache, owned or not.
    pub fn caches(&self) -> impl Iterator<Item = &Cache> {
        self.caches.iter().map(|(_, cache)| cache)
    }

    #[inline]
    pub fn stats_of<'a>(&'a self, local: Option<Local<'a>>) -> &'a ThreadStats {
        local.map_or(&self.uncached, |local| local.cache().stats())
    }

    /// Adds to one of the caller's figures.
    #[inline]
    pub fn count(&self, local: Option<Local<'_>>, figure: Figure, change: usize) {
        match local {
            Some(local) => local.cache().stats().add(figure, change),
            None => self.uncached.add_shared(figure, change),
        }
    }

    /// The sum of a wrapping figure over all threads.
    pub fn sum(&self, figure: impl Fn(&ThreadStats) -> usize) -> usize {
        let all = self.caches().map(Cache::stats).chain([&self.uncached]);
        all.map(figure).fold(0, usize::wrapping_add)
    }

    /// The same for bytes. The threads are read one after another, while blocks pass between them.
    pub fn total(&self, figure: impl Fn(&ThreadStats) -> usize) -> usize {
        self.sum(figure).cast_signed().max(0).cast_unsigned()
    }

    /// A cache for the calling thread. Its bins are as its last owner left them.
    pub fn acquire(&self, os: &impl Os) -> Option<Local<'_>> {
        let id = self
            .caches
            .pop(&self.spare)
            .or_else(|| self.adopt(os))
            .or_else(|| self.caches.add(os))?;
        // SAFETY: each of the three ways makes the cache this thread's.
        let local = unsafe { Local::new(self.caches.get(id)) };
        Owner::set(local.cache(), Some(os.current_thread()));
        local.reset(id);
        Some(local)
    }

    /// Keeps a cache for the next thread.
    ///
    /// # Safety
    ///
    /// `local` came from here, and no copy of it is used again.
    pub unsafe fn release(&self, local: Local<'_>) {
        Owner::set(local.cache(), None);
        local.id().into_iter().for_each(|id| self.caches.push(&self.spare, id));
    }

    /// For the child of a fork, whose one thread has the cache `local`. The others are never used again,
    /// since their threads may have been halfway through changing them.
    pub fn after_fork(&self, local: Option<Local<'_>>, os: &impl Os) {
        for cache in self.caches() {
            Owner::set(cache, None);
            // SAFETY: no other thread is left. Spare caches need this too, for their next owners.
            unsafe { Local::new(cache) }.forget_thief();
        }
        if let Some(local) = local {
            Owner::set(local.cache(), Some(os.current_thread()));
        }
    }

    /// Takes over a cache whose thread died without releasing it, if one of the next two is such.
    ///
    /// That happens when a thread's first call comes in the last round of its key destructors.
    fn adopt(&self, os: &impl Os) -> Option<Id> {
        let len = self.caches.len();
        (0..len.min(2)).find_map(|_| {
            let (id, cache) = self.caches.nth(self.next_check.fetch_add(1, Relaxed) % len)?;
            let owner = Owner::of(cache);
            // The kernel orders the dead thread's last write before its answer.
            owner.thread().filter(|&thread| os.has_exited(thread))?;
            cache
                .owner()
                .compare_exchange(owner.0, owner.followed_by(None), Relaxed, Relaxed)
                .ok()?;
            Some(id)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::{Blank, Kernel};

    #[test]
    fn a_thief_that_a_fork_leaves_behind_keeps_no_bins_from_the_child() {
        let registry = Registry::blank();
        let [own, spare] = [(); 2].map(|()| registry.acquire(&Kernel).unwrap());
        [own, spare].into_iter().for_each(|local| core::mem::forget(local.cache().begin_theft()));
        assert!(own.bins().is_none() && spare.bins().is_none());
        // SAFETY: it came from the registry, and is not used again.
        unsafe { registry.release(spare) };
        registry.after_fork(Some(own), &Kernel);
        assert!(own.bins().is_some() && registry.acquire(&Kernel).unwrap().bins().is_some());
    }

    #[test]
    fn an_owner_differs_from_an_earlier_one_of_the_same_name() {
        let first = Owner(Owner(0).followed_by(Some(5)));
        let nobody = Owner(first.followed_by(None));
        let second = Owner(nobody.followed_by(Some(5)));
        assert_eq!([first, nobody, second].map(Owner::thread), [Some(5), None, Some(5)]);
        assert_ne!(first.0, second.0);
    }
}
