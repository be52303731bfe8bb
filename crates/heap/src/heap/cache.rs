//! A thread's cache: a stack of free blocks for each class. Both fast paths are here.
//!
//! They take the class from the layout, so they read no span, no block and nothing shared. A free
//! by pointer takes it from one tag of the page map, and marks the block.

use core::alloc::Layout;
use core::marker::PhantomData;

use super::class::{BIN_SLOTS, CLASSES, Class, last_byte};
use super::free_list::Shard;
use super::geometry::SMALL_MAX;
use super::mark;
use super::slab::{Id, Record};
use super::stash::{Shelves, Stash};
use super::tuning::{BIN_WARM_UP, FREES_PER_CHECK, PREFETCH_AHEAD};
use super::window::Window;
use crate::os::{blank, prefetch, unlikely};
use crate::sync::{AtomicU32, AtomicU64, AtomicUsize, Cell, Relaxed};

/// One class's stack: the slots from `floor` to `top` are full, and it may grow to `ceiling`.
struct Bin<'a> {
    top: &'a Cell<u32>,
    floor: &'a Cell<u32>,
    ceiling: &'a Cell<u32>,
    misses: &'a Cell<u32>,
}

/// An array for each field of a [`Bin`], which one instruction can index by class.
#[repr(C)]
struct Bins {
    tops: [Cell<u32>; CLASSES],
    floors: [Cell<u32>; CLASSES],
    ceilings: [Cell<u32>; CLASSES],
    misses: [Cell<u32>; CLASSES],
}
blank!(Bins { tops, floors, ceilings, misses });

/// What a thread has done, for others to read.
pub struct Tally {
    /// Bytes taken from spans and the pool, less those given back. It wraps: only the sum over all
    /// threads means anything.
    pub live: AtomicUsize,
    /// Roughly, calls made.
    pub calls: AtomicUsize,
    /// The most that `live` has been since the thread last gave way to a limit.
    pub high: AtomicUsize,
    /// Bytes that have passed through the slow paths while the reclaimer was due.
    pub overdue: AtomicUsize,
}
blank!(Tally { live, calls, high, overdue });

/// The cells are its owner's, who reaches them through a [`Local`]. The atomics are anyone's.
#[repr(C, align(64))]
pub struct Cache {
    /// The fast paths serve blocks smaller than this: [`SMALL_MAX`], or zero to close them.
    fast_below: AtomicUsize,
    /// Frees until the next one is checked.
    countdown: Cell<u32>,
    id: Cell<u32>,
    window: Window,
    bins: Bins,
    shelves: Shelves,
    pub(super) tally: Tally,
    /// Which thread owns it, as `threads` encodes that.
    pub(super) owner: AtomicU64,
    link: AtomicU32,
    pub(super) stash: Stash,
    slots: [Cell<usize>; BIN_SLOTS],
}
blank!(Cache {
    fast_below,
    countdown,
    id,
    window,
    bins,
    shelves,
    tally,
    owner,
    link,
    stash,
    slots
});

// SAFETY: only a `Local` reaches the cells, and only one thread at a time has one.
unsafe impl Sync for Cache {}

impl Record for Cache {
    fn link(&self) -> &AtomicU32 {
        &self.link
    }
}

impl Cache {
    /// Opens or closes the fast paths. Calls that find them closed are served all the same.
    pub fn set_open(&self, open: bool) {
        self.fast_below.store(if open { SMALL_MAX } else { 0 }, Relaxed);
    }
}

/// A cache in the hands of its owner.
#[derive(Clone, Copy)]
pub struct Local<'a> {
    cache: &'a Cache,
    on_one_thread: PhantomData<*const ()>,
}

impl<'a> Local<'a> {
    /// # Safety
    ///
    /// The calling thread owns `cache`. Or `cache` stays closed, and only the `try_` and `fast_`
    /// methods are called.
    #[inline]
    pub unsafe fn new(cache: &'a Cache) -> Self {
        Self { cache, on_one_thread: PhantomData }
    }

    /// The cache itself.
    #[inline]
    pub fn cache(self) -> &'a Cache {
        self.cache
    }

    /// The class of `layout`, if the fast paths serve it.
    #[inline]
    pub fn fast_class(self, layout: Layout) -> Option<Class> {
        self.fast_class_for(layout.size(), layout.align())
    }

    /// The same for any size, and an alignment that is a power of two. Size 0 is not served.
    #[inline]
    pub fn fast_class_for(self, size: usize, align: usize) -> Option<Class> {
        let last = last_byte(size, align);
        if last >= self.cache.fast_below.load(Relaxed) {
            return None;
        }
        // SAFETY: `fast_below` is never above `SMALL_MAX`.
        unsafe { core::hint::assert_unchecked(last < SMALL_MAX) };
        Class::ending_at(last)
    }

    /// The class of the small block that starts at `addr`, if the fast paths can tell, and it does
    /// not look freed.
    #[inline]
    pub fn fast_class_at(self, addr: usize) -> Option<Class> {
        let tag = self.cache.window.tag(addr)?;
        // One comparison finds both a page that is in no span and a cache that is closed.
        if tag.class_index() >= self.cache.fast_below.load(Relaxed) {
            return None;
        }
        // SAFETY: the tag is a span's, so it was made from a class.
        let class = unsafe { Class::nth(tag.class_index()).unwrap_unchecked() };
        // SAFETY: the mark is read only where a block starts.
        (class.divides(tag.offset_of(addr)) && !unsafe { mark::is_set(addr) }).then_some(class)
    }

    /// The fast path of allocation.
    #[inline]
    pub fn try_alloc(self, layout: Layout) -> Option<usize> {
        self.pop(self.fast_class(layout)?)
    }

    /// The same for a block that is to be freed by pointer, of a class that a `fast_` method gave.
    #[inline]
    pub fn try_alloc_of(self, class: Class) -> Option<usize> {
        // SAFETY: the block is small, and has just become this thread's.
        self.pop(class).inspect(|&block| unsafe { mark::clear(block) })
    }

    /// The fast path of freeing.
    ///
    /// # Safety
    ///
    /// `block` is live and has `layout`, in this cache's heap. After `true` it is freed.
    #[inline]
    pub unsafe fn try_free(self, block: usize, layout: Layout) -> bool {
        self.fast_class(layout).is_some_and(|class| self.count_and_push(class, block))
    }

    /// The fast path of freeing by pointer. It declines an address at which no block starts, and
    /// a block that looks freed.
    ///
    /// # Safety
    ///
    /// `block` is not a small block of this cache's heap, or it is live. After `true` it is freed.
    #[inline]
    pub unsafe fn try_free_by_pointer(self, block: usize) -> bool {
        let freed =
            self.fast_class_at(block).is_some_and(|class| self.count_and_push(class, block));
        if freed {
            // SAFETY: the block is in this thread's bin, where no other can reach it.
            unsafe { mark::set(block) };
        }
        freed
    }

    #[inline]
    fn count_and_push(self, class: Class, block: usize) -> bool {
        let countdown = self.cache.countdown.get().wrapping_sub(1);
        self.cache.countdown.set(countdown);
        countdown != 0 && self.push(class, block)
    }

    #[inline]
    fn bin(self, class: Class) -> Bin<'a> {
        let (Bins { tops, floors, ceilings, misses }, nth) = (&self.cache.bins, class.index());
        Bin { top: &tops[nth], floor: &floors[nth], ceiling: &ceilings[nth], misses: &misses[nth] }
    }

    #[inline]
    pub(super) fn window(self) -> &'a Window {
        &self.cache.window
    }

    #[inline]
    pub(super) fn pop(self, class: Class) -> Option<usize> {
        let bin = self.bin(class);
        let top = bin.top.get();
        let floor = bin.floor.get();
        if top == floor {
            unlikely();
            return None;
        }
        bin.top.set(top - 1);
        // SAFETY: a bin's bounds lie within the slots.
        let slot = |index: u32| unsafe { self.cache.slots.get_unchecked(index as usize) }.get();
        // The heap never touches a block, so in a burst the program's first write to each would miss.
        prefetch(slot(
            (top.cast_signed() - 1 - PREFETCH_AHEAD).max(floor.cast_signed()).cast_unsigned(),
        ));
        Some(slot(top - 1))
    }

    #[inline]
    pub(super) fn push(self, class: Class, block: usize) -> bool {
        let bin = self.bin(class);
        let top = bin.top.get();
        if top == bin.ceiling.get() {
            return false;
        }
        bin.top.set(top + 1);
        // SAFETY: a bin's bounds lie within the slots.
        unsafe { self.cache.slots.get_unchecked(top as usize) }.set(block);
        true
    }

    /// Whether the free that the fast path has just declined is the one in many to check.
    pub(super) fn is_check_due(self) -> bool {
        let due = self.cache.countdown.get() == 0;
        if due {
            self.cache.countdown.set(FREES_PER_CHECK);
        }
        due
    }

    /// Lets a bin that was empty or full hold more from now on, and returns all its slots.
    pub(super) fn grow(self, class: Class) -> &'a [Cell<usize>] {
        let (bin, (floor, most)) = (self.bin(class), class.bin_slots());
        if bin.ceiling.get() < floor + most {
            let misses = bin.misses.get() + 1;
            bin.misses.set(misses);
            if misses > BIN_WARM_UP {
                bin.ceiling.set(floor + most.min(1 << (misses - BIN_WARM_UP)));
            }
        }
        &self.cache.slots[floor as usize..bin.ceiling.get() as usize]
    }

    /// The blocks in a bin, oldest first.
    pub(super) fn blocks(self, class: Class) -> &'a [Cell<usize>] {
        let bin = self.bin(class);
        &self.cache.slots[bin.floor.get() as usize..bin.top.get() as usize]
    }

    /// Declares that the first `len` of a bin's slots are its blocks.
    pub(super) fn set_len(self, class: Class, len: usize) {
        let bin = self.bin(class);
        bin.top.set((bin.floor.get() + len as u32).min(bin.ceiling.get()));
    }

    /// Starts an empty cache afresh for a new thread.
    pub(super) fn reset(self, id: Id) {
        self.cache.id.set(id.bits());
        self.cache.countdown.set(FREES_PER_CHECK);
        self.cache.shelves.reset();
        for class in Class::all() {
            let (bin, (floor, _)) = (self.bin(class), class.bin_slots());
            [bin.top, bin.floor, bin.ceiling].iter().for_each(|bound| bound.set(floor));
            bin.misses.set(0);
        }
    }

    /// The cache's number. One that was never given to a thread has none.
    #[inline]
    pub(crate) fn id(self) -> Option<Id> {
        Id::from_bits(self.cache.id.get())
    }

    #[inline]
    pub(super) fn shard(self) -> Shard {
        self.id().map_or(Shard::FIRST, Shard::of_cache)
    }

    #[inline]
    pub(super) fn shelves(self) -> &'a Shelves {
        &self.cache.shelves
    }
}
