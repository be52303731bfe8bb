//! Large blocks: runs of pages, from the thread's cache or the page heap.

use core::alloc::Layout;

use super::parts::Parts;
use super::pressure;
use super::zeroing::Zeroing;
use crate::geometry::{HUGE_PAGE, PAGE, scaled};
use crate::os::{Extent, Os, fatal};
use crate::pages::{Claim, Entry, Fill, Page, PageHeap, Request, Run, Zone, movable};
use crate::policy::large::{cache_size, longest_fit, offset_in, pages_for, with_headroom};
use crate::policy::tuning::{FREES_PER_CHECK, ZEROED_DENSE_MAX};
use crate::thread_cache::{Figure, Local};

/// A call for a large block counts as this many, so that one a second keeps a program busy.
const CALL_WEIGHT: usize = FREES_PER_CHECK as usize / 4;

/// One call for a large block.
pub struct Large<'a, O> {
    parts: &'a Parts<O>,
    zeroing: &'a Zeroing,
    local: Option<Local<'a>>,
}

impl<'a, O: Os> Large<'a, O> {
    #[inline]
    pub fn new(parts: &'a Parts<O>, zeroing: &'a Zeroing, local: Option<Local<'a>>) -> Self {
        Self { parts, zeroing, local }
    }

    #[inline]
    fn pages(&self) -> &'a PageHeap<O> {
        self.parts.pages()
    }

    /// Records that a block has gone from `old` pages to `new`.
    #[inline]
    fn count(&self, old: usize, new: usize) {
        self.parts.threads().count(
            self.local,
            Figure::Large,
            new.wrapping_sub(old).wrapping_mul(PAGE),
        );
        self.parts.threads().count(self.local, Figure::Calls, CALL_WEIGHT);
    }

    /// The address of a new block that has the pages `run`.
    #[inline]
    fn hand_out(&self, run: Run, layout: Layout) -> usize {
        self.count(0, run.len());
        run.start.addr() + offset_in(run.len(), layout, run.start.scatter())
    }

    #[inline]
    pub fn alloc(&self, layout: Layout, zeroed: bool) -> Option<usize> {
        let pages = pages_for(layout);
        let fill = match self.local {
            _ if !zeroed => Fill::Anything,
            Some(local) if local.large().note_zeros(pages) => Fill::BulkZeros,
            _ => Fill::Zeros,
        };
        let may_be_cached = layout.align() <= PAGE && !(zeroed && pages > ZEROED_DENSE_MAX);
        let cached = self
            .local
            .filter(|_| may_be_cached)
            .and_then(|it| it.large().take(pages, longest_fit(pages)));
        match cached {
            Some(block) if zeroed && self.pages().is_unproven(block.run()) => {
                self.pages().release_block(block)
            }
            Some(block) => {
                let addr = self.hand_out(block.into_run(), layout);
                // SAFETY: the block lies in the run, which is this thread's.
                unsafe { fill.apply(self.pages().os(), Extent { addr, len: layout.size() }) };
                return Some(addr);
            }
            None => {}
        }
        self.alloc_from_pages(layout, pages, fill)
    }

    /// A new block for one that is growing from `old` bytes, with room to grow again if that can be had.
    pub fn alloc_grown(&self, layout: Layout, old: usize) -> Option<usize> {
        let roomy = Layout::from_size_align(with_headroom(old / PAGE) * PAGE, layout.align()).ok();
        let roomy = roomy.filter(|roomy| layout.size() > old && roomy.size() > layout.size());
        roomy.and_then(|roomy| self.alloc(roomy, false)).or_else(|| self.alloc(layout, false))
    }

    #[inline(never)]
    fn alloc_from_pages(&self, layout: Layout, pages: usize, fill: Fill) -> Option<usize> {
        let align = layout.align().div_ceil(PAGE);
        if align > Entry::MAX_PAGES || pages > Entry::MAX_PAGES {
            return None;
        }
        let request = Request::exactly(pages, align, Zone::Large).by(self.local.map(Local::cursor));
        let watched = fill != Fill::Anything && pages > ZEROED_DENSE_MAX;
        let (fill, credit) =
            if watched { self.zeroing.choose_fill(pages, fill) } else { (fill, 0) };
        let warm = || {
            let wants_warm = !fill.wants_cold() && !self.pages().belongs_apart(pages, align);
            wants_warm.then(|| self.pages().take_warm(request, fill))?
        };
        let any = || self.parts.take_any(request, fill);
        let claim = match warm() {
            Some(claim) => claim,
            None if !self.pages().could_grant(pages) => return None,
            None => {
                if let Some(addr) = self.alloc_apart(pages, align) {
                    return Some(addr);
                }
                let drained = self.parts.prepare_to_grow(self.local, pages).then(warm).flatten();
                drained.or_else(any).or_else(|| {
                    self.parts.give_up_caches(self.local);
                    any()
                })?
            }
        };
        let run = self.enter(claim, watched);
        self.zeroing.lend(run.start, credit);
        Some(self.hand_out(run, layout))
    }

    /// Gives a block a mapping of its own, if addresses are so limited that it should have one.
    fn alloc_apart(&self, pages: usize, align: usize) -> Option<usize> {
        if pages >= HUGE_PAGE {
            self.pages().addresses().look_at_limit(self.pages().os());
        }
        self.pages().belongs_apart(pages, align).then_some(())?;
        // The heap's idle pages cannot serve this block, and must not add to its peak.
        pressure::yield_memory(self.parts, pages);
        // SAFETY: there is no old block.
        unsafe { self.map_apart(None, pages) }
    }

    /// # Safety
    ///
    /// `old` was mapped apart, and is the caller's.
    unsafe fn map_apart(&self, old: Option<Run>, pages: usize) -> Option<usize> {
        // SAFETY: the caller's contract.
        let map = || unsafe { self.pages().map_apart(old, pages) };
        let new = map().or_else(|| pressure::yield_addresses(self.parts).then(map)?)?;
        self.count(old.map_or(0, Run::len), new.len());
        Some(new.start.addr())
    }

    fn enter(&self, claim: Claim, watched: bool) -> Run {
        let run = claim.into_run();
        self.pages().map().set_entries(run.first(1), Entry::Large { pages: run.len(), watched });
        run
    }

    /// The pages of the block at `addr` and whether it is watched, or its pages if it is mapped apart.
    ///
    /// # Safety
    ///
    /// The block is live and the caller's.
    #[inline]
    unsafe fn claim_of(&self, addr: usize) -> Result<(Claim, bool), Run> {
        let start = Page::containing(addr);
        let Entry::Large { pages, watched } = self.pages().map().entry(start) else {
            let what = "a block was freed that is not live, or not with its own size";
            return Err(self.pages().apart().find(addr).unwrap_or_else(|| fatal(what, addr)));
        };
        // SAFETY: the caller's contract.
        Ok((unsafe { Claim::assume(Run::new(start, pages)) }, watched))
    }

    /// # Safety
    ///
    /// The block at `addr` is live and the caller's.
    #[inline]
    pub unsafe fn free(&self, addr: usize) {
        // SAFETY: the caller's contract.
        let (block, watched) = match unsafe { self.claim_of(addr) } {
            Ok(found) => found,
            Err(apart) => {
                self.count(apart.len(), 0);
                // SAFETY: as above.
                return unsafe { self.pages().unmap_apart(apart) };
            }
        };
        let (pages, release) = (block.run().len(), |block| self.pages().release_block(block));
        self.count(pages, 0);
        match self.local {
            Some(local) if !watched && !self.pages().memory().is_over_limit() => {
                local.large().put(block, cache_size(local.cursor().is_crowded()), release);
            }
            _ => {
                if watched {
                    self.zeroing.judge(self.pages().memory(), &block);
                }
                release(block);
            }
        }
        pressure::after_free(self.parts, self.local, pages * PAGE);
    }

    /// Gives the block `data` the large size `size` without copying it, and returns its address. After
    /// `None` it is as it was.
    ///
    /// # Safety
    ///
    /// The block is live and the caller's.
    pub unsafe fn resize(&self, data: Extent, align: usize, size: usize) -> Option<usize> {
        let (offset, align) = (data.addr % PAGE, align.div_ceil(PAGE));
        let pages = (offset + size).div_ceil(PAGE).max(1);
        // SAFETY: the caller's contract. Wherever this fails, the claim lapses back into the block.
        let (block, watched) = match unsafe { self.claim_of(data.addr) } {
            Ok(found) => found,
            Err(apart) => {
                let may_resize =
                    align <= self.pages().memory().kernel_page() && self.pages().could_grant(pages);
                // SAFETY: as above.
                return may_resize.then(|| unsafe { self.map_apart(Some(apart), pages) })?;
            }
        };
        let old = block.run().len();
        let block = if pages > old {
            // SAFETY: the caller's contract.
            unsafe { self.grow(block, data, align, pages) }?
        } else if size < data.len
            && old > longest_fit(with_headroom(pages)).min(with_headroom(pages) + HUGE_PAGE)
        {
            let (block, tail) = block.split_first(pages);
            self.pages().release_block(tail);
            block
        } else {
            return Some(data.addr);
        };
        let stays_watched = watched && block.run().len() > ZEROED_DENSE_MAX;
        let new = self.enter(block, stays_watched);
        let credit = if watched { self.zeroing.forget(Page::containing(data.addr)) } else { 0 };
        if stays_watched {
            self.zeroing.lend(new.start, credit);
        }
        self.count(old, new.len());
        pressure::after_free(self.parts, self.local, old.saturating_sub(new.len()) * PAGE);
        Some(new.start.addr() + offset)
    }

    /// Extends `block` to `pages` where it is, or else moves its huge pages to where it has room.
    ///
    /// # Safety
    ///
    /// `data` is the bytes of `block`.
    unsafe fn grow(&self, block: Claim, data: Extent, align: usize, pages: usize) -> Option<Claim> {
        let (heap, old) = (self.pages(), block.run());
        // A block that outgrows the page heap leaves it while the copy is still small.
        let leaves = heap.belongs_apart(pages, align) && !heap.belongs_apart(old.len(), align);
        if leaves || !heap.could_grant(pages) {
            return None;
        }
        let behind = Run::new(old.start, pages).skip(old.len());
        let retry = || {
            heap.crowds_addresses()
                && pressure::yield_addresses(self.parts)
                && heap.make_available(behind)
        };
        if heap.make_available(behind) || retry() {
            if heap.map().cold_pages(behind) > 0 {
                self.parts.prepare_to_grow(self.local, behind.len());
            }
            if let Some(more) = heap.take_at(behind) {
                return Some(block.join(more));
            }
        }
        // With fewer huge pages to move, copying the two ends would be most of the work anyway.
        if movable(data).len() < scaled(2, 1) * HUGE_PAGE || !heap.can_move() {
            return None;
        }
        let pages = pages.max(scaled(with_headroom(old.len()), 0));
        self.parts.prepare_to_grow(self.local, pages - old.len());
        // SAFETY: the caller's contract.
        let moved = unsafe { heap.relocate(data, pages, align) }?;
        heap.release_block(block);
        Some(moved)
    }
}
