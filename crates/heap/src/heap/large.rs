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

/// Where a new large block is.
enum Placed {
    InPool(Run),
    Apart(Run),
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
            None => match self.take_large(local, pages, layout.align().div_ceil(PAGE), fill)? {
                Placed::InPool(run) => (run, true),
                Placed::Apart(run) => {
                    self.tally(local, run.len() * PAGE, LARGE_CALL_WEIGHT);
                    return Some(run.start.addr());
                }
            },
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
    ) -> Option<Placed> {
        if align > Entry::MAX_PAGES || pages > Entry::MAX_PAGES {
            return None;
        }
        let (notes, zeroed) = (local.map(Local::shelves), fill != Fill::Anything);
        // First, while nothing is half done: a preloaded library's clock may allocate.
        let misses =
            notes.map(|notes| notes.pace.note_miss(notes.seeker.is_crowded(), || self.os().now()));
        let want = Want::exactly(pages, align, Zone::Large).by(notes.map(|notes| &notes.seeker));
        let fill = if zeroed && self.pool.may_be_sparse(pages) { Fill::SparseZeros } else { fill };
        let warm = || self.pool.take_warm(want, fill);
        let claim = match (!self.pool.belongs_apart(pages, align)).then(warm).flatten() {
            Some(claim) => claim,
            None if !self.pool.could_grant(pages) => return None,
            None => {
                if let Some(run) = self.take_apart(pages, align) {
                    return Some(Placed::Apart(run));
                }
                self.take_unstashed(local, want, fill)
                    .or_else(|| self.take_any(want, fill))
                    .or_else(|| {
                        self.give_up_caches(local);
                        self.take_any(want, fill)
                    })?
            }
        };
        if let Some(nth) = misses.filter(|_| pages < HUGE_BLOCK && !zeroed) {
            self.pool.note_miss(claim.run(), nth);
        }
        Some(Placed::InPool(self.enter(claim, zeroed && pages > ZEROED_DENSE_MAX)))
    }

    /// Gives a block a mapping of its own, if addresses are so limited that it should have one.
    fn take_apart(&self, pages: usize, align: usize) -> Option<Run> {
        if pages >= FRAME {
            self.pool.look_at_addresses();
        }
        if !self.pool.belongs_apart(pages, align) {
            return None;
        }
        // The heap's idle pages cannot serve this block, and must not add to its peak.
        self.yield_memory(pages * PAGE);
        let map = || self.pool.map_apart(pages);
        map().or_else(|| self.yield_addresses().then(map)?).inspect(|_| self.note_growth())
    }

    fn enter(&self, claim: Claim, watched: bool) -> Run {
        let run = claim.into_run();
        self.pool.map.set_entries(run.first(1), Entry::Large { pages: run.len(), watched });
        run
    }

    /// The pages of the large block at `addr` and whether it is watched, unless it is mapped apart.
    ///
    /// # Safety
    ///
    /// The block is live and the caller's.
    #[inline]
    unsafe fn claim_of(&self, addr: usize) -> Option<(Claim, bool)> {
        let start = Page::containing(addr);
        let Entry::Large { pages, watched } = self.pool.map.entry(start) else { return None };
        // SAFETY: the caller's contract.
        Some((unsafe { Claim::assume(Run::new(start, pages)) }, watched))
    }

    /// The pages of a large block that is not in the page map.
    #[cold]
    fn run_apart(&self, addr: usize) -> Run {
        let what = "a block was freed that is not live, or not with its own size";
        self.pool.apart.find(addr).unwrap_or_else(|| fatal(what, addr))
    }

    /// # Safety
    ///
    /// The block at `addr` is live and the caller's.
    #[inline]
    pub(super) unsafe fn free_large(&self, local: Option<Local<'_>>, addr: usize) {
        // SAFETY: the caller's contract.
        let Some((claim, watched)) = (unsafe { self.claim_of(addr) }) else {
            let run = self.run_apart(addr);
            self.tally(local, (run.len() * PAGE).wrapping_neg(), LARGE_CALL_WEIGHT);
            // SAFETY: as above.
            return unsafe { self.pool.unmap_apart(run) };
        };
        let bytes = claim.run().len() * PAGE;
        self.tally(local, bytes.wrapping_neg(), LARGE_CALL_WEIGHT);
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
        self.after_free(local, bytes);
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
        let offset = data.addr % PAGE;
        let pages = (offset + size).div_ceil(PAGE).max(1);
        // SAFETY: the caller's contract. Wherever this fails, the claim lapses back into the block.
        let Some((block, _)) = (unsafe { self.claim_of(data.addr) }) else {
            // SAFETY: as above.
            return unsafe { self.resize_apart(local, self.run_apart(data.addr), align, pages) };
        };
        let old = block.run();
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
        self.after_free(local, old.len().saturating_sub(new.len()) * PAGE);
        Some(new.start.addr() + offset)
    }

    /// # Safety
    ///
    /// `old` was mapped apart, and is the caller's.
    #[cold]
    unsafe fn resize_apart(
        &self,
        local: Option<Local<'_>>,
        old: Run,
        align: usize,
        pages: usize,
    ) -> Option<usize> {
        if align > self.os().page_size() || !self.pool.could_grant(pages) {
            return None;
        }
        // SAFETY: the caller's contract.
        let resize = || unsafe { self.pool.resize_apart(old, pages) };
        let new = resize().or_else(|| self.yield_addresses().then(resize)?)?;
        self.tally(local, new.len().wrapping_sub(old.len()).wrapping_mul(PAGE), LARGE_CALL_WEIGHT);
        Some(new.start.addr())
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
        // A block that outgrows the pool leaves it while the copy is still small.
        let leaves = self.pool.belongs_apart(pages, align)
            && !self.pool.belongs_apart(block.run().len(), align);
        if leaves || !self.pool.could_grant(pages) {
            return None;
        }
        let behind = Run::new(block.run().start, pages).skip(block.run().len());
        let is_available = || self.pool.make_available(behind);
        if is_available()
            || self.pool.crowds_addresses() && self.yield_addresses() && is_available()
        {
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
        if frames < REALLOC_MOVE_FRAMES * FRAME || !self.pool.can_move() {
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
