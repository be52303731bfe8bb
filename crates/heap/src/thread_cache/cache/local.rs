//! A cache as its owner uses it: both fast paths, and the way to its parts for the slow ones.
//!
//! The fast paths take the class from the layout, so they read no span, no block and nothing shared.
//! A free by pointer takes it from one tag of the page map, and marks the block.

use core::alloc::Layout;
use core::marker::PhantomData;

use super::{Cache, FREE, OWNER, OwnBins, ROBBED, Reason, THIEF};
use crate::geometry::SMALL_MAX;
use crate::pages::SearchCursor;
use crate::policy::tuning::FREES_PER_CHECK;
use crate::records::Id;
use crate::spans::{Class, Shard, last_byte};
use crate::sync::{Acquire, Cell, Relaxed, light_fence};
use crate::thread_cache::large_cache::LargeCacheOwner;
use crate::thread_cache::mark;
use crate::thread_cache::span_reserve::ReserveOwner;
use crate::thread_cache::traps::TrapsOwner;
use crate::thread_cache::window::Window;

/// A cache in the hands of its owner.
#[derive(Clone, Copy)]
pub struct Local<'a> {
    cache: &'a Cache,
    on_one_thread: PhantomData<*const ()>,
}

/// The fast paths.
impl<'a> Local<'a> {
    /// # Safety
    ///
    /// The calling thread owns `cache`. Or `cache` stays blank, and only the `try_` and `fast_`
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

    #[inline]
    fn gate(self) -> usize {
        // Pairs with the fence of a thief, which then sees all of the fast paths before this one.
        light_fence();
        self.cache.gate.load(Relaxed)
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
        if last >= self.gate() {
            return None;
        }
        // SAFETY: the gate is never above `SMALL_MAX`.
        unsafe { core::hint::assert_unchecked(last < SMALL_MAX) };
        Class::ending_at(last)
    }

    /// The class of the small block that starts at `addr`, if the fast paths can tell, and it does
    /// not look freed.
    #[inline]
    pub fn fast_class_at(self, addr: usize) -> Option<Class> {
        let tag = self.cache.window.tag(addr)?;
        // One comparison finds both a page that is in no span and a gate that is closed.
        if tag.class_index() >= self.gate() {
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
        self.cache.bins.pop(self.fast_class(layout)?)
    }

    /// The same for a block that is to be freed by pointer, of a class that a `fast_` method has just
    /// given. Each answer of those is good for one block.
    #[inline]
    pub fn try_alloc_of(self, class: Class) -> Option<usize> {
        // SAFETY: the block is small, and has just become this thread's.
        self.cache.bins.pop(class).inspect(|&block| unsafe { mark::clear(block) })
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
            // SAFETY: the block is on top of this thread's bin, where no other can reach it.
            unsafe { mark::set(block) };
        }
        freed
    }

    /// [`try_free`](Self::try_free) again, after it has missed because the sampler screens every free.
    ///
    /// # Safety
    ///
    /// As for `try_free`, and the thread screens its frees.
    #[inline]
    pub unsafe fn try_free_screened(self, block: usize, layout: Layout) -> bool {
        self.fast_class(layout).is_some_and(|class| self.push_screened(class, block))
    }

    /// The same for [`try_free_by_pointer`](Self::try_free_by_pointer).
    ///
    /// # Safety
    ///
    /// As for `try_free_by_pointer`, and the thread screens its frees.
    #[inline]
    pub unsafe fn try_free_screened_by_pointer(self, block: usize) -> bool {
        let pushed = self.fast_class_at(block).filter(|&class| self.push_screened(class, block));
        // SAFETY: the block is on top of this thread's bin, where no other can reach it.
        pushed.inspect(|_| unsafe { mark::set(block) }).is_some()
    }

    #[inline]
    fn push_screened(self, class: Class, block: usize) -> bool {
        self.traps().count_screened_free() && self.cache.bins.push(class, block)
    }

    #[inline]
    fn count_and_push(self, class: Class, block: usize) -> bool {
        let countdown = self.cache.countdown.get().wrapping_sub(1);
        self.cache.countdown.set(countdown);
        countdown != 0 && self.cache.bins.push(class, block)
    }
}

/// The parts, for the slow paths.
impl<'a> Local<'a> {
    /// The bins, unless another thread is emptying them. This also opens the fast paths, if it may.
    #[inline]
    pub fn bins(self) -> Option<OwnBins<'a>> {
        let cache = self.cache;
        let take = |token| matches!(token, FREE | ROBBED).then_some(OWNER);
        // Acquire pairs with the Release in `Theft::drop`.
        if cache.token.fetch_update(Acquire, Relaxed, take).ok()? == ROBBED {
            cache.bins.forget_stolen();
        }
        if cache.gate.load(Relaxed) == 0 && cache.reasons.load(Relaxed) == 0 {
            cache.open();
        }
        Some(OwnBins(cache))
    }

    /// The blocks in a bin, while no other thread uses the heap. For the checker.
    pub(crate) fn peek_bin(self, class: Class) -> &'a [Cell<usize>] {
        self.cache.bins.blocks(class)
    }

    #[inline]
    pub(crate) fn large(self) -> LargeCacheOwner<'a> {
        LargeCacheOwner::new(&self.cache.large, &self.cache.large_notes)
    }

    #[inline]
    pub(crate) fn reserve(self) -> ReserveOwner<'a> {
        ReserveOwner::new(&self.cache.reserve, &self.cache.reserve_notes)
    }

    /// Its part in sampling.
    #[inline]
    pub fn traps(self) -> TrapsOwner<'a> {
        TrapsOwner::new(&self.cache.traps, &self.cache.bins, &self.cache.countdown)
    }

    #[inline]
    pub(crate) fn cursor(self) -> &'a SearchCursor {
        &self.cache.cursor
    }

    #[inline]
    pub(crate) fn window(self) -> &'a Window {
        &self.cache.window
    }

    /// Whether the free that the fast path has just declined is the one in many to check.
    pub(crate) fn is_check_due(self) -> bool {
        let due = self.cache.countdown.get() == 0;
        if due {
            self.cache.countdown.set(FREES_PER_CHECK);
        }
        due
    }

    /// Starts all but the bins afresh for a new thread.
    pub(in crate::thread_cache) fn reset(self, id: Id) {
        self.cache.id.set(id.bits());
        self.cache.countdown.set(FREES_PER_CHECK);
        self.cache.cursor.reset();
        self.reserve().reset();
        self.cache.set_closed(Reason::Counting, false);
    }

    /// For the child of a fork: takes the token back from a thief that did not come along. What the
    /// bins held is lost, since the thief may have given any of it away.
    pub(in crate::thread_cache) fn forget_thief(self) {
        if self.cache.token.load(Relaxed) == THIEF {
            self.cache.bins.reset();
            self.cache.token.store(FREE, Relaxed);
        }
    }

    /// The cache's number. One that was never given to a thread has none.
    #[inline]
    pub(crate) fn id(self) -> Option<Id> {
        Id::from_bits(self.cache.id.get())
    }

    #[inline]
    pub(crate) fn shard(self) -> Shard {
        self.id().map_or(Shard::FIRST, Shard::of_cache)
    }

    /// The shard of a caller that may have no cache.
    #[inline]
    pub(crate) fn shard_of(local: Option<Self>) -> Shard {
        local.map_or(Shard::FIRST, Self::shard)
    }
}
