//! The calls of C, whose `free` and `realloc` are not told a block's size.
//!
//! They go by the page map's tags, and check the pointer as they do. A block that is allocated here
//! is resized and freed only here.

use core::alloc::Layout;

use super::large::Large;
use super::parts::Parts;
use super::small::Small;
use crate::geometry::PAGE;
use crate::os::{Extent, Os, fatal};
use crate::pages::{Entry, Page, PageHeap};
use crate::spans::{Class, Tag};
use crate::thread_cache::{Local, mark};

/// The bytes that the live block at `addr` can hold, or `None` if no block could start there.
#[inline]
pub fn usable_size(pages: &PageHeap<impl Os>, addr: usize) -> Option<usize> {
    let page = Page::containing(addr);
    match pages.map().entry(page) {
        Entry::None => pages.apart().find(addr).map(|run| run.len() * PAGE),
        Entry::Large { pages, .. } => Some(pages * PAGE - addr % PAGE),
        Entry::Span(_) => Tag(pages.map().tag(page)).small_block(addr).map(Class::size),
    }
}

/// One such call.
pub struct PointerCall<'a, O> {
    parts: &'a Parts<O>,
    large: Large<'a, O>,
    local: Option<Local<'a>>,
}

impl<'a, O: Os> PointerCall<'a, O> {
    #[inline]
    pub(super) fn new(parts: &'a Parts<O>, large: Large<'a, O>, local: Option<Local<'a>>) -> Self {
        Self { parts, large, local }
    }

    /// Allocates a block, for a call that the fast path has not served.
    #[inline]
    pub fn alloc(&self, layout: Layout, zeroed: bool) -> Option<usize> {
        let Some(class) = Class::of(layout) else {
            return self
                .large
                .alloc(layout, zeroed)
                .inspect(|&block| self.tag(block, Tag::of_large(block)));
        };
        let block = Small::new(self.parts, self.local, class).alloc()?;
        // SAFETY: the block is small and new.
        unsafe {
            mark::clear(block);
            if zeroed {
                self.parts.pages().os().zero(Extent { addr: block, len: layout.size() });
            }
        }
        Some(block)
    }

    /// [`Local::try_free_by_pointer`] again, if that has missed only because the thread's window was on another
    /// region. So a heap whose spans lie in several regions still frees with no locked instruction.
    ///
    /// # Safety
    ///
    /// As for that call.
    #[inline]
    pub unsafe fn try_free_elsewhere(&self, block: usize) -> bool {
        let is_small = || {
            let tag = Tag(self.parts.pages().map().tag(Page::containing(block)));
            Class::nth(tag.class_index()).is_some()
        };
        self.local.is_some_and(|local| {
            local.window().tag(block).is_none() && is_small() && {
                self.move_window(local, block);
                // SAFETY: the caller's contract.
                unsafe { local.try_free_by_pointer(block) }
            }
        })
    }

    /// Makes the thread's window show the region of the small `block`.
    #[inline]
    fn move_window(&self, local: Local<'_>, block: usize) {
        let (first, tags) = self.parts.pages().map().tags_around(Page::containing(block));
        // SAFETY: a heap's regions last as long as its caches.
        unsafe { local.window().move_to(first, tags) };
    }

    /// Frees a block, for a call that no fast path has served.
    ///
    /// # Safety
    ///
    /// `block` is live, came from such a call of this heap, and is not used again.
    #[inline]
    pub unsafe fn free(&self, block: usize) {
        let Some(class) = self.class_of(block) else {
            self.tag(block, Tag::NONE);
            // SAFETY: the caller's contract.
            return unsafe { self.large.free(block) };
        };
        self.local.into_iter().for_each(|local| self.move_window(local, block));
        if self.is_free(class, block) {
            fatal("a block was freed twice", block);
        }
        // SAFETY: the caller's contract.
        unsafe { mark::set(block) };
        Small::new(self.parts, self.local, class).free(block);
    }

    /// Gives a block a new size and alignment. After `None` the block is as it was.
    ///
    /// # Safety
    ///
    /// As for [`free`](Self::free), but after `None` the block is still live.
    pub unsafe fn realloc(&self, block: usize, layout: Layout) -> Option<usize> {
        let (old, new) = (self.class_of(block), Class::of(layout));
        if old.is_some_and(|class| self.is_free(class, block)) {
            fatal("a block was resized after it was freed", block);
        }
        if old.is_some() && old == new {
            return Some(block);
        }
        let data = Extent { addr: block, len: usable_size(self.parts.pages(), block)? };
        let is_aligned = block & (layout.align() - 1) == 0;
        if old.is_none() && new.is_none() && is_aligned {
            // First, because a block that moves gives its old pages to other threads.
            self.tag(block, Tag::NONE);
            // SAFETY: the caller's contract.
            let resized = unsafe { self.large.resize(data, layout.align(), layout.size()) };
            let now = resized.unwrap_or(block);
            self.tag(now, Tag::of_large(now));
            if resized.is_some() {
                return resized;
            }
        }
        let moved = match new {
            Some(_) => self.alloc(layout, false),
            None => self
                .large
                .alloc_grown(layout, data.len)
                .inspect(|&new| self.tag(new, Tag::of_large(new))),
        };
        let Some(moved) = moved else {
            // C programs count on a block always being able to shrink.
            return (is_aligned && layout.size() <= data.len).then_some(block);
        };
        // SAFETY: both blocks are this thread's, and the old one is not used again.
        unsafe {
            self.parts
                .pages()
                .os()
                .copy(Extent { len: data.len.min(layout.size()), ..data }, moved);
            self.free(block);
        }
        Some(moved)
    }

    /// Moves a block to pages of its own, as if it were large, so that no fast path will free it. After
    /// `None` it is as it was.
    ///
    /// # Safety
    ///
    /// As for [`realloc`](Self::realloc), and the block holds `layout`.
    pub unsafe fn isolate(&self, block: usize, layout: Layout) -> Option<usize> {
        let moved = self.large.alloc(layout, false)?;
        self.tag(moved, Tag::of_large(moved));
        // SAFETY: both blocks are this thread's, and the old one is not used again.
        unsafe {
            self.parts.pages().os().copy(Extent { addr: block, len: layout.size() }, moved);
            self.free(block);
        }
        Some(moved)
    }

    /// The class of the block at `addr`, or `None` if it is large. Ends the process if there is none.
    #[inline]
    fn class_of(&self, addr: usize) -> Option<Class> {
        let tag = Tag(self.parts.pages().map().tag(Page::containing(addr)));
        if tag == Tag::of_large(addr) {
            return None;
        }
        tag.small_block(addr).or_else(|| self.expect_apart(addr, tag))
    }

    /// The class of a block that is mapped apart, which has none.
    #[cold]
    fn expect_apart(&self, addr: usize, tag: Tag) -> Option<Class> {
        let what = if self.parts.pages().apart().find(addr).is_some() {
            return None;
        } else if tag != Tag::NONE {
            "invalid pointer: it is not the start of a block"
        } else if self.parts.pages().map().is_mapped(Page::containing(addr)) {
            "invalid pointer: a block was freed twice, or this is not the start of one"
        } else {
            "invalid pointer: it was not allocated by tensalloc"
        };
        fatal(what, addr)
    }

    #[inline]
    fn tag(&self, large_block: usize, tag: Tag) {
        self.parts.pages().map().set_tag(Page::containing(large_block), tag.0);
    }

    /// Whether the small block of `class` at `block` is marked, and in the caller's bin or its span.
    fn is_free(&self, class: Class, block: usize) -> bool {
        let in_bin = || {
            let bins = self.local.and_then(Local::bins);
            bins.is_some_and(|bins| bins.blocks(class).iter().any(|slot| slot.get() == block))
        };
        let in_span = || {
            let (_, span) = self.parts.spans(None).span_of(block, class);
            span.is_free(class.block_at(block - span.start().addr()))
        };
        // SAFETY: the class came from the block's tag.
        (unsafe { mark::is_set(block) }) && (in_bin() || in_span())
    }
}
