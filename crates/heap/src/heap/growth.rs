//! What the heap tries before it takes cold pages, and before it fails.

use super::Heap;
use super::cache::{Cache, Local};
use super::pages::{Claim, Fill, Want, Zone};
use super::tuning::STASH_WHILE_GROWING;
use crate::os::Os;

impl<O: Os> Heap<O> {
    /// Takes warm pages from the pool, if need be after the stashes have been returned to it.
    pub(super) fn take_warm(
        &self,
        local: Option<Local<'_>>,
        want: Want,
        fill: Fill,
    ) -> Option<Claim> {
        self.pool.take_warm(want, fill).or_else(|| self.take_unstashed(local, want, fill))
    }

    /// For a request that has found no warm run: tries again if stashes had pages to give.
    pub(super) fn take_unstashed(
        &self,
        local: Option<Local<'_>>,
        want: Want,
        fill: Fill,
    ) -> Option<Claim> {
        if self.prepare_to_grow(local, want.most, want.zone) {
            self.pool.take_warm(want, fill)
        } else {
            None
        }
    }

    pub(super) fn take_any(&self, want: Want, fill: Fill) -> Option<Claim> {
        let claim = self.pool.take_any(want, fill)?;
        self.note_growth();
        Some(claim)
    }

    /// Drains stashes that hold too much for a heap that needs `pages` more, and says if it did.
    ///
    /// The caller's is looked at every time. Other threads' cost a cache miss each, so they wait
    /// for a review.
    pub(super) fn prepare_to_grow(
        &self,
        local: Option<Local<'_>>,
        pages: usize,
        zone: Zone,
    ) -> bool {
        let review = self.pool.budget.take_review(pages);
        if review || self.pool.density(zone).verdict().is_undecided() {
            self.pool.judge_density(zone);
        }
        let allowed = STASH_WHILE_GROWING.of(self.pool.budget.resident());
        let blocks_cost = usize::from(!self.is_stash_free());
        let held =
            |cache: &Cache| cache.stash.span_pages() + blocks_cost * cache.stash.block_pages();
        let own = local.map(Local::cache).filter(|cache| held(cache) > allowed);
        own.into_iter().for_each(|cache| self.drain(cache));
        if !review {
            return own.is_some();
        }
        let holders = || self.threads.caches().filter(|cache| held(cache) > 0);
        let others = holders().map(held).sum::<usize>() > allowed;
        if others {
            holders().for_each(|cache| self.drain(cache));
        }
        self.pool.review(pages);
        own.is_some() || others
    }

    pub(super) fn note_growth(&self) {
        self.reclaimer.note_growth(self.pool.budget.resident());
    }

    /// Returns the large blocks and empty spans in any thread's stash to the pool.
    fn drain(&self, cache: &Cache) {
        cache.stash.drain_blocks(|block| self.release_large(block));
        cache.stash.drain_spans(|id| self.unpark(id));
    }

    /// Returns everything in any thread's stash to the pool.
    pub(super) fn empty_stash(&self, cache: &Cache) {
        self.drain(cache);
        cache.stash.take_supply().into_iter().for_each(|pages| self.pool.release(pages));
    }

    /// Returns all that can be reached to the pool: the caller's bins, and every thread's stash.
    pub(super) fn empty_caches(&self, local: Option<Local<'_>>) {
        local.into_iter().for_each(|local| self.flush_bins(local));
        self.threads.caches().for_each(|cache| self.empty_stash(cache));
    }

    /// The last resort before a request fails. Free pages inside spans count against a limit too.
    pub(super) fn give_up_caches(&self, local: Option<Local<'_>>) {
        self.empty_caches(local);
        if self.pool.budget.is_limited() {
            self.hollow_spans(|_| true);
        }
    }
}
