//! The calls of C, whose `free` and `realloc` are not told a block's size.
//!
//! They go by the page map's tags, and check the pointer as they do. A block that is allocated here
//! is resized and freed only here.

use core::alloc::Layout;

use super::cache::Local;
use super::class::Class;
use super::geometry::PAGE;
use super::pages::{Entry, Page, Tag};
use super::{Heap, mark};
use crate::os::{Extent, Os, fatal};

impl<O: Os> Heap<O> {
    /// As [`alloc`](Self::alloc), for a block that is to be freed by pointer.
    #[inline]
    pub fn alloc_by_pointer(
        &self,
        local: Option<Local<'_>>,
        layout: Layout,
        zeroed: bool,
    ) -> Option<usize> {
        let block = self.alloc(local, layout, zeroed)?;
        if Class::of(layout).is_none() {
            self.tag_large(block, Tag::of_large(block));
        } else {
            // SAFETY: the block is small and new.
            unsafe { mark::clear(block) };
        }
        Some(block)
    }

    /// Frees a block, for a call that [`Local::try_free_by_pointer`] has not served.
    ///
    /// # Safety
    ///
    /// `block` is live, came from a by-pointer call of this heap, and is not used again.
    #[inline]
    pub unsafe fn free_by_pointer(&self, local: Option<Local<'_>>, block: usize) {
        let Some(class) = self.class_of(block) else {
            self.tag_large(block, Tag::NONE);
            // SAFETY: the caller's contract.
            return unsafe { self.free_large(local, block) };
        };
        if let Some(local) = local {
            let (first, tags) = self.pool.map.tags_around(Page::containing(block));
            // SAFETY: a heap's regions last as long as its caches.
            unsafe { local.window().move_to(first, tags) };
        }
        if self.is_free(local, class, block) {
            fatal("a block was freed twice", block);
        }
        // SAFETY: the caller's contract.
        unsafe { mark::set(block) };
        self.free_small(local, class, block);
    }

    /// Gives a block a new size and alignment. After `None` the block is as it was.
    ///
    /// # Safety
    ///
    /// As for [`free_by_pointer`](Self::free_by_pointer), but after `None` the block is still live.
    pub unsafe fn realloc_by_pointer(
        &self,
        local: Option<Local<'_>>,
        block: usize,
        layout: Layout,
    ) -> Option<usize> {
        let (old, new) = (self.class_of(block), Class::of(layout));
        if old.is_some_and(|class| self.is_free(local, class, block)) {
            fatal("a block was resized after it was freed", block);
        }
        let data = Extent { addr: block, len: self.usable_size(block)? };
        let is_aligned = block & (layout.align() - 1) == 0;
        if old.is_some() && old == new {
            return Some(block);
        }
        if old.is_none() && new.is_none() && is_aligned {
            // First, because a block that moves gives its old pages to other threads.
            self.tag_large(block, Tag::NONE);
            // SAFETY: the caller's contract.
            let resized = unsafe { self.resize_large(local, data, layout.align(), layout.size()) };
            let now = resized.unwrap_or(block);
            self.tag_large(now, Tag::of_large(now));
            if resized.is_some() {
                return resized;
            }
        }
        let Some(moved) = self.alloc_by_pointer(local, layout, false) else {
            // C programs count on a block always being able to shrink.
            return (is_aligned && layout.size() <= data.len).then_some(block);
        };
        // SAFETY: both blocks are this thread's, and the old one is not used again.
        unsafe {
            self.pool.os.copy(Extent { len: data.len.min(layout.size()), ..data }, moved);
            self.free_by_pointer(local, block);
        }
        Some(moved)
    }

    /// The bytes that the live block at `addr` can hold, or `None` if no block could start there.
    #[inline]
    pub fn usable_size(&self, addr: usize) -> Option<usize> {
        let page = Page::containing(addr);
        match self.pool.map.entry(page) {
            Entry::None => self.pool.apart.find(addr).map(|run| run.len() * PAGE),
            Entry::Large { pages, .. } => Some(pages * PAGE - addr % PAGE),
            Entry::Span(_) => self.pool.map.tag(page).small_block(addr).map(Class::size),
        }
    }

    /// The class of the block at `addr`, or `None` if it is large. Ends the process if there is none.
    #[inline]
    fn class_of(&self, addr: usize) -> Option<Class> {
        let tag = self.pool.map.tag(Page::containing(addr));
        if tag == Tag::of_large(addr) {
            return None;
        }
        tag.small_block(addr).or_else(|| self.expect_apart(addr, tag))
    }

    /// The class of a block that is mapped apart, which has none.
    #[cold]
    fn expect_apart(&self, addr: usize, tag: Tag) -> Option<Class> {
        if self.pool.apart.find(addr).is_some() {
            return None;
        }
        let page = Page::containing(addr);
        let what = if tag != Tag::NONE {
            "invalid pointer: it is not the start of a block"
        } else if self
            .pool
            .map
            .find_region(page)
            .is_some_and(|_| self.pool.map.frame(page).is_mapped())
        {
            "invalid pointer: a block was freed twice, or this is not the start of one"
        } else {
            "invalid pointer: it was not allocated by tensalloc"
        };
        fatal(what, addr)
    }

    #[inline]
    fn tag_large(&self, block: usize, tag: Tag) {
        self.pool.map.set_tag(Page::containing(block), tag);
    }

    /// Whether the small block of `class` at `block` is marked, and in the caller's bin or its span.
    fn is_free(&self, local: Option<Local<'_>>, class: Class, block: usize) -> bool {
        let in_bin = |local: Local<'_>| local.blocks(class).iter().any(|slot| slot.get() == block);
        let in_span = || {
            let (_, span) = self.span_of(block, class);
            span.is_free(class.block_at(block - span.start().addr()))
        };
        // SAFETY: the class came from the block's tag.
        (unsafe { mark::is_set(block) }) && (local.is_some_and(in_bin) || in_span())
    }
}
