//! The large blocks that a thread has freed and keeps, in buckets by length.
//!
//! Invariant: a slot that the owner's notes call empty is. One that they call full may have been drained.

use super::slots::{Counter, RunSlot};
use crate::geometry::{BUCKET_WAYS, CACHED_RUN_MAX};
use crate::os::blank;
use crate::pages::{Claim, Run};
use crate::policy::tuning::BULK_ZEROS;
use crate::sync::Cell;

const PER_DOUBLING: usize = 4;
const BUCKETS: usize = bucket_of(CACHED_RUN_MAX) + 1;
// Each bucket has a bit in one word, and each of its ways a bit in another.
const _: () = assert!(bucket_of(2 * CACHED_RUN_MAX) < 63 && BUCKET_WAYS <= 32);

#[inline]
const fn bucket_of(pages: usize) -> usize {
    let shift = ((pages | PER_DOUBLING).ilog2() - PER_DOUBLING.ilog2()) as usize;
    PER_DOUBLING * shift + (pages >> shift)
}

/// The blocks keep their entries in the page map.
#[repr(C, align(64))]
pub struct LargeCache {
    buckets: [[RunSlot; BUCKET_WAYS]; BUCKETS],
    pages: Counter,
}
blank!(LargeCache { buckets, pages });

impl LargeCache {
    pub fn pages(&self) -> usize {
        self.pages.get()
    }

    pub fn drain(&self, mut release: impl FnMut(Claim)) {
        let slots = self.buckets.as_flattened().iter().take_while(|_| self.pages() > 0);
        for claim in slots.filter(|slot| slot.peek().is_some()).filter_map(RunSlot::take) {
            self.pages.note_drained(claim.run().len());
            release(claim);
        }
    }

    /// The blocks, while no thread changes them. For the checker.
    pub fn contents(&self) -> impl Iterator<Item = Run> {
        self.buckets.as_flattened().iter().filter_map(RunSlot::peek)
    }
}

/// What only the owner knows.
pub struct LargeNotes {
    /// A bit for each bucket that has a full slot.
    stocked: Cell<u64>,
    /// Pages of zeros asked for since the last free of a large block.
    zeros: Cell<usize>,
    /// A bit for each full slot of a bucket.
    ways: [Cell<u32>; BUCKETS],
}
blank!(LargeNotes { stocked, zeros, ways });

#[derive(Clone, Copy)]
pub struct LargeCacheOwner<'a> {
    cache: &'a LargeCache,
    notes: &'a LargeNotes,
}

impl<'a> LargeCacheOwner<'a> {
    #[inline]
    pub(super) fn new(cache: &'a LargeCache, notes: &'a LargeNotes) -> Self {
        Self { cache, notes }
    }

    /// Counts a request for `pages` of zeros, and says whether they are too many to stay in the
    /// CPU's cache, with those before them.
    pub fn note_zeros(self, pages: usize) -> bool {
        self.notes.zeros.set(self.notes.zeros.get().saturating_add(pages));
        self.notes.zeros.get() > BULK_ZEROS
    }

    /// Takes a block of `least` to `most` pages, as short as can be found.
    #[inline]
    pub fn take(self, least: usize, most: usize) -> Option<Claim> {
        if least > CACHED_RUN_MAX {
            return None;
        }
        let mut buckets =
            self.notes.stocked.get() & ((2 << bucket_of(most)) - (1 << bucket_of(least)));
        while buckets != 0 {
            let bucket = buckets.trailing_zeros() as usize;
            let mut ways = self.notes.ways[bucket].get();
            while ways != 0 {
                // The highest first: it was freed last, and is likeliest to be in the CPU's cache.
                let way = ways.ilog2() as usize;
                ways ^= 1 << way;
                if self.cache.buckets[bucket][way]
                    .peek()
                    .is_none_or(|run| (least..=most).contains(&run.len()))
                    && let Some(claim) = self.take_from(bucket, way)
                {
                    return Some(claim);
                }
            }
            buckets &= buckets - 1;
        }
        None
    }

    /// Keeps a block, within a `budget` of pages. Whatever has to go instead, that block or others, is
    /// passed to `release`.
    #[inline]
    pub fn put(self, claim: Claim, budget: usize, mut release: impl FnMut(Claim)) {
        let pages = claim.run().len();
        self.notes.zeros.set(0);
        if pages > CACHED_RUN_MAX.min(budget) {
            return release(claim);
        }
        if self.cache.pages() + pages > budget {
            // Starting over keeps sizes that are no longer asked for from filling the budget.
            self.drain(&mut release);
        }
        let bucket = bucket_of(pages);
        let mut way = self.notes.ways[bucket].get().trailing_ones() as usize;
        if way >= BUCKET_WAYS {
            way = claim.run().start.scatter() % BUCKET_WAYS;
            self.take_from(bucket, way).into_iter().for_each(release);
        }
        self.set_ways(bucket, self.notes.ways[bucket].get() | 1 << way);
        self.cache.pages.change(pages, 0);
        self.cache.buckets[bucket][way].put(claim);
    }

    /// As [`LargeCache::drain`], but faster, since the notes say where the blocks are.
    #[inline(never)]
    pub fn drain(self, mut release: impl FnMut(Claim)) {
        while let Some(bucket) = self.notes.stocked.get().checked_ilog2() {
            let way = self.notes.ways[bucket as usize].get().trailing_zeros();
            self.take_from(bucket as usize, way as usize).into_iter().for_each(&mut release);
        }
    }

    /// Empties a slot that the notes call full.
    #[inline]
    fn take_from(self, bucket: usize, way: usize) -> Option<Claim> {
        self.set_ways(bucket, self.notes.ways[bucket].get() & !(1 << way));
        let claim = self.cache.buckets[bucket][way].take()?;
        self.cache.pages.change(0, claim.run().len());
        Some(claim)
    }

    #[inline]
    fn set_ways(self, bucket: usize, ways: u32) {
        let stocked = &self.notes.stocked;
        self.notes.ways[bucket].set(ways);
        stocked.set(stocked.get() & !(1 << bucket) | u64::from(ways != 0) << bucket);
    }
}
