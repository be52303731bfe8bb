//! Large blocks: runs of pages, from the thread's stash or the pool.

use core::alloc::Layout;
use core::hint::select_unpredictable;

use super::Heap;
use super::cache::Local;
use super::geometry::{FRAME, PAGE};
use super::pages::{Claim, Entry, Fill, Page, Pool, Run, Want, Zone};
use super::tuning::{
    HUGE_BLOCK, LARGE_CALL_WEIGHT, LARGE_STEP_MAX, LARGE_STEPS, REALLOC_MOVE_FRAMES, STAGGER_FROM,
    STAGGER_STEP, STASH_FIT, ZEROED_DENSE_MAX,
};
use crate::os::{Extent, Os, fatal};

/// The pages that a block takes, with room to stagger its start.
#[inline]
fn pages_for(layout: Layout) -> usize {
    let stagger = PAGE.saturating_sub(layout.align().max(STAGGER_STEP));
    // Sizes on both sides of the threshold come mixed, so a branch would often be mispredicted.
    let stagger = select_unpredictable(layout.size() >= STAGGER_FROM, stagger, 0);
    let below_step = (1 << ((layout.size() / LARGE_STEPS).min(LARGE_STEP_MAX) | 1).ilog2()) - 1;
    ((layout.size().saturating_sub(1) | below_step) + stagger) / PAGE + 1
}

/// Where in its first page a block starts. If every block started at the same offset, element `i`
/// of many tensors would compete for one set of the CPU's cache.
#[inline]
fn staggered_start(run: Run, layout: Layout) -> usize {
    let room = (run.len() * PAGE - layout.size()).min(PAGE - 1);
    let offset = (run.start.scatter() % PAGE) * (room + 1) / PAGE;
    run.start.addr() + (offset & !(layout.align().max(STAGGER_STEP) - 1))
}

impl<O: Os> Heap<O> {
    /// Whether stashed pages cost no memory, because the program does not touch its blocks.
    #[inline]
    pub(super) fn is_stash_free(&self) -> bool {
        self.pool.density(Zone::Large).verdict().is_sparse() && !self.pool.budget.is_limited()
    }

    #[inline]
    pub(super) fn alloc_large(
        &self,
        local: Option<Local<'_>>,
        layout: Layout,
        zeroed: bool,
    ) -> Option<usize> {
        let pages = pages_for(layout);
        let watched = zeroed && pages > ZEROED_DENSE_MAX;
        let bulk = zeroed && local.is_some_and(|local| local.shelves().pace.note_zeros(pages));
        let zeros = if bulk { Fill::BulkZeros } else { Fill::Zeros };
        let fill = if zeroed { zeros } else { Fill::Anything };
        let stashed = local.filter(|_| layout.align() <= PAGE && !watched).and_then(|local| {
            if self.is_stash_free() {
                local.take_loose_block(pages).or_else(|| local.take_block(pages, 2 * pages))
            } else {
                local.take_block(pages, pages + STASH_FIT.of(pages))
            }
        });
        let (run, is_filled) = match stashed {
            Some(claim) => (claim.into_run(), !zeroed),
            None => (self.take_large(local, pages, layout.align().div_ceil(PAGE), fill)?, true),
        };
        self.tally(local, run.len() * PAGE, LARGE_CALL_WEIGHT);
        let addr = staggered_start(run, layout);
        if !is_filled {
            // SAFETY: the block lies in the run, which is this thread's.
            unsafe { self.pool.clear(Extent { addr, len: layout.size() }, fill) };
        }
        Some(addr)
    }

    /// Takes a large block's pages from the pool, and enters the block in the page map.
    #[inline(never)]
    fn take_large(
        &self,
        local: Option<Local<'_>>,
        pages: usize,
        align: usize,
        fill: Fill,
    ) -> Option<Run> {
        if align > Entry::MAX_PAGES || pages > Entry::MAX_PAGES {
            return None;
        }
        let (notes, zeroed) = (local.map(Local::shelves), fill != Fill::Anything);
        // First, while nothing is half done: a preloaded library's clock may allocate.
        let misses =
            notes.map(|notes| notes.pace.note_miss(notes.seeker.is_crowded(), || self.os().now()));
        let want = Want::exactly(pages, align, Zone::Large).by(notes.map(|notes| &notes.seeker));
        let fill = if zeroed && self.pool.may_be_sparse(pages) { Fill::SparseZeros } else { fill };
        let claim = match self.pool.take_warm(want, fill) {
            Some(claim) => claim,
            None if !self.pool.could_grant(pages) => return None,
            None => self
                .take_unstashed(local, want, fill)
                .or_else(|| self.take_any(want, fill))
                .or_else(|| {
                    self.give_up_caches(local);
                    self.take_any(want, fill)
                })?,
        };
        if let Some(nth) = misses.filter(|_| pages < HUGE_BLOCK && !zeroed) {
            self.pool.note_miss(claim.run(), nth);
        }
        Some(self.enter(claim, zeroed && pages > ZEROED_DENSE_MAX))
    }

    fn enter(&self, claim: Claim, watched: bool) -> Run {
        let run = claim.into_run();
        self.pool.map.set_entries(run.first(1), Entry::Large { pages: run.len(), watched });
        run
    }

    /// The pages of the large block at `addr`, and whether it is watched.
    ///
    /// # Safety
    ///
    /// The block is live and the caller's.
    #[inline]
    unsafe fn claim_of(&self, addr: usize) -> (Claim, bool) {
        let start = Page::containing(addr);
        let Entry::Large { pages, watched } = self.pool.map.entry(start) else {
            fatal("a block was freed that is not live, or not with its own size", addr)
        };
        // SAFETY: the caller's contract.
        (unsafe { Claim::assume(Run::new(start, pages)) }, watched)
    }

    /// # Safety
    ///
    /// The block at `addr` is live and the caller's.
    #[inline]
    pub(super) unsafe fn free_large(&self, local: Option<Local<'_>>, addr: usize) {
        // SAFETY: the caller's contract.
        let (claim, watched) = unsafe { self.claim_of(addr) };
        self.tally(local, (claim.run().len() * PAGE).wrapping_neg(), LARGE_CALL_WEIGHT);
        match local {
            Some(local) if !watched && !self.pool.budget.is_exceeded() => {
                let budget =
                    local.shelves().pace.note_free(claim.run().len(), self.is_stash_free());
                local.put_block(claim, budget, |block| self.release_large(block));
            }
            _ => {
                if watched {
                    self.pool.judge_zeroed(&claim);
                }
                self.release_large(claim);
            }
        }
    }

    /// Gives a large block's pages to the pool.
    #[inline(never)]
    pub(super) fn release_large(&self, block: Claim) {
        self.pool.map.set_entries(block.run().first(1), Entry::None);
        self.pool.release(block);
    }

    /// Gives the large block `data` the large size `size` without copying it, and returns its address.
    /// After `None` it is as it was.
    ///
    /// # Safety
    ///
    /// The block is live and the caller's.
    pub(super) unsafe fn resize_large(
        &self,
        local: Option<Local<'_>>,
        data: Extent,
        align: usize,
        size: usize,
    ) -> Option<usize> {
        // SAFETY: the caller's contract. Wherever this fails, the claim lapses back into the block.
        let (block, _) = unsafe { self.claim_of(data.addr) };
        let (old, offset) = (block.run(), data.addr % PAGE);
        let pages = (offset + size).div_ceil(PAGE).max(1);
        let block = if pages > old.len() {
            // SAFETY: the caller's contract.
            unsafe { self.grow_large(local, block, data, align.div_ceil(PAGE), pages) }?
        } else if size < data.len && old.len() > pages + STASH_FIT.of(pages) {
            let (block, tail) = block.split_first(pages);
            self.pool.release(tail);
            block
        } else {
            return Some(data.addr);
        };
        let new = self.enter(block, false);
        self.tally(local, new.len().wrapping_sub(old.len()).wrapping_mul(PAGE), LARGE_CALL_WEIGHT);
        Some(new.start.addr() + offset)
    }

    /// Extends `block` to `pages` where it is, or else moves its frames to where it has room.
    ///
    /// # Safety
    ///
    /// `data` is the bytes of `block`.
    unsafe fn grow_large(
        &self,
        local: Option<Local<'_>>,
        block: Claim,
        data: Extent,
        align: usize,
        pages: usize,
    ) -> Option<Claim> {
        if !self.pool.could_grant(pages) {
            return None;
        }
        let behind = Run::new(block.run().start, pages).skip(block.run().len());
        if self.pool.make_available(behind) {
            let grows = self.pool.map.count(behind, |word| word.cold()) > 0;
            if grows {
                self.prepare_to_grow(local, behind.len(), Zone::Large);
            }
            if let Some(more) = self.pool.take_at(behind) {
                if grows {
                    self.note_growth();
                }
                return Some(block.join(more));
            }
        }
        let frames = Pool::<O>::movable(data).len();
        if frames < REALLOC_MOVE_FRAMES * FRAME || !self.pool.moves.are_enabled() {
            return None;
        }
        self.prepare_to_grow(local, behind.len(), Zone::Large);
        // SAFETY: the caller's contract.
        let moved = unsafe { self.pool.relocate(data, pages, align) }?;
        self.release_large(block);
        self.note_growth();
        Some(moved)
    }
}
