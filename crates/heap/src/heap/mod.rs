//! The lock-free heap.
//!
//! ```text
//! small blocks:  cache ─ small ─ free_list ─ span ─┐
//! large blocks:  stash ─ large ────────────────────┴─ growth ─ pages ─ the kernel
//! ```
//!
//! A heap is a value over an [`Os`], and every call names the cache that it may use. So loom, the
//! fuzzers and the fault tests run this code on heaps of their own.

mod by_pointer;
mod cache;
mod check;
mod class;
mod flush;
mod free_list;
pub mod geometry;
mod growth;
mod large;
mod mark;
mod pace;
mod pages;
mod pressure;
mod reclaim;
mod slab;
mod small;
mod span;
mod stash;
mod table;
mod threads;
mod tuning;
mod window;

use core::alloc::Layout;

pub use cache::{Cache, Local};
pub use pages::HugePages;
pub use reclaim::Clocks;

use self::cache::Tally;
use self::class::Class;
use self::free_list::FreeList;
use self::geometry::PAGE;
use self::pages::Pool;
use self::reclaim::Reclaimer;
use self::threads::Threads;
use crate::os::{Blank, Extent, Os};
use crate::sync::Relaxed;

/// A heap. Blocks are addresses, which [`pointer`](crate::os::pointer) makes usable.
///
/// A [`Local`] that is passed to a method must have come from the same heap. A heap never unmaps
/// anything, so one that is dropped leaves that to its `O`.
pub struct Heap<O> {
    pool: Pool<O>,
    free_list: FreeList,
    threads: Threads,
    /// The calls made without a cache.
    uncached: Tally,
    /// Says when the reclaimer thread is to be started.
    pub reclaimer: Reclaimer,
}

/// What a heap holds, in bytes.
#[derive(Clone, Copy, Debug)]
// Other copies of the crate get it from the preloaded library.
#[repr(C)]
pub struct Usage {
    /// In blocks that are live or in a thread's bins.
    pub live: usize,
    /// In warm pages.
    pub resident: usize,
    /// The most that `resident` has been.
    pub peak: usize,
}

impl<O: Os> Heap<O> {
    /// An empty heap. All but `os` is blank, so a static one can be zeros.
    pub fn new(os: O) -> Self {
        Self {
            pool: Pool::new(os),
            free_list: Blank::blank(),
            threads: Blank::blank(),
            uncached: Blank::blank(),
            reclaimer: Blank::blank(),
        }
    }

    /// The layer below.
    pub fn os(&self) -> &O {
        &self.pool.os
    }

    /// Allocates a block, for a call that [`Local::try_alloc`] has not served.
    #[inline]
    pub fn alloc(&self, local: Option<Local<'_>>, layout: Layout, zeroed: bool) -> Option<usize> {
        let Some(class) = Class::of(layout) else {
            return self.alloc_large(local, layout, zeroed);
        };
        let addr = self.alloc_small(local, class)?;
        if zeroed {
            // SAFETY: the block is this thread's.
            unsafe { self.pool.os.zero(Extent { addr, len: layout.size() }) };
        }
        Some(addr)
    }

    /// Frees a block, for a call that [`Local::try_free`] has not served.
    ///
    /// # Safety
    ///
    /// `block` is live in this heap, has `layout`, and is not used again.
    #[inline]
    pub unsafe fn free(&self, local: Option<Local<'_>>, block: usize, layout: Layout) {
        match Class::of(layout) {
            Some(class) => self.free_small(local, class, block),
            // SAFETY: the caller's contract.
            None => unsafe { self.free_large(local, block) },
        }
    }

    /// Gives a block a new size. After `None` the block is as it was.
    ///
    /// # Safety
    ///
    /// `block` is live in this heap and has `layout`. After `Some`, only that address is used.
    pub unsafe fn realloc(
        &self,
        local: Option<Local<'_>>,
        block: usize,
        layout: Layout,
        size: usize,
    ) -> Option<usize> {
        let new_layout = Layout::from_size_align(size, layout.align()).ok()?;
        let data = Extent { addr: block, len: layout.size() };
        // A free takes the class from the layout, so a block stays only if its class does.
        let kept = match (Class::of(layout), Class::of(new_layout)) {
            // SAFETY: the caller's contract.
            (None, None) => unsafe { self.resize_large(local, data, layout.align(), size) },
            (old, new) => (old == new).then_some(block),
        };
        kept.or_else(|| {
            let new = self.alloc(local, new_layout, false)?;
            // SAFETY: both blocks are this thread's, and the old one is not used again.
            unsafe {
                self.pool.os.copy(Extent { len: data.len.min(size), ..data }, new);
                self.free(local, block, layout);
            }
            Some(new)
        })
    }

    /// What the heap holds now.
    pub fn usage(&self) -> Usage {
        let live =
            self.tallies().fold(0usize, |sum, tally| sum.wrapping_add(tally.live.load(Relaxed)));
        let resident = self.pool.budget.resident() * PAGE;
        // The tallies are read one after another, while blocks pass between their threads.
        let live = (live.cast_signed().max(0) as usize).min(resident);
        Usage { live, resident, peak: resident.max(self.pool.budget.peak() * PAGE) }
    }

    /// Caps the bytes in warm pages, and gives back what is over the cap if it can.
    pub fn set_limit(&self, local: Option<Local<'_>>, bytes: Option<usize>) {
        self.pool.budget.set_limit(bytes.map_or(usize::MAX, |bytes| bytes / PAGE));
        if self.pool.budget.is_exceeded() {
            self.trim(local);
        }
    }

    /// Chooses when to ask for huge pages.
    pub fn set_huge_pages(&self, when: HugePages) {
        self.pool.advice.set_huge_pages(when);
    }

    /// Never moves pages from now on.
    pub fn disable_moves(&self) {
        self.pool.moves.disable();
    }

    /// While `pinned`, no page is purged, moved or unmapped, so that a device can keep using it.
    pub fn set_pinned(&self, pinned: bool) {
        self.pool.set_pinned(pinned);
    }

    fn tally_of<'a>(&'a self, local: Option<Local<'a>>) -> &'a Tally {
        local.map_or(&self.uncached, |local| &local.cache().tally)
    }

    fn tallies(&self) -> impl Iterator<Item = &Tally> {
        self.threads.caches().map(|cache| &cache.tally).chain([&self.uncached])
    }

    /// A count that changes when the program calls the heap.
    fn calls(&self) -> usize {
        self.tallies().fold(0, |sum, tally| sum.wrapping_add(tally.calls.load(Relaxed)))
    }

    /// Adds to the caller's tally. A thread that has a cache needs no locked instruction for it.
    #[inline]
    fn tally(&self, local: Option<Local<'_>>, live: usize, calls: usize) {
        match local.map(|local| &local.cache().tally) {
            Some(own) => {
                own.live.store(own.live.load(Relaxed).wrapping_add(live), Relaxed);
                own.calls.store(own.calls.load(Relaxed).wrapping_add(calls), Relaxed);
            }
            None => {
                self.uncached.live.fetch_add(live, Relaxed);
                self.uncached.calls.fetch_add(calls, Relaxed);
            }
        }
    }
}
