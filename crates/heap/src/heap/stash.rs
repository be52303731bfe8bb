//! The pages that a thread keeps from the pool: large blocks, empty spans, and pages for new spans.
//!
//! They sit in atomic slots. Only the owner fills a slot, but any thread may empty it, so memory is
//! never stuck with a thread that sleeps.

use super::cache::Local;
use super::geometry::{PAGE, PARKED_SPANS, STASH_LONGEST, STASH_WAYS};
use super::pace::Pace;
use super::pages::{Claim, Page, Run, Seeker};
use super::slab::Id;
use super::tuning::{SPAN_BYTES, SPAN_SUPPLY};
use crate::os::blank;
use crate::sync::{Acquire, AtomicU32, AtomicU64, AtomicUsize, Cell, Relaxed, Release};

const PER_DOUBLING: usize = 4;
const SHELVES: usize = shelf_of(STASH_LONGEST) + 1;
// Each shelf has a bit in one word, and a request may accept a run of twice its length.
const _: () = assert!(shelf_of(2 * STASH_LONGEST) < 63);

/// Runs are shelved by length, four shelves to each doubling.
#[inline]
const fn shelf_of(pages: usize) -> usize {
    let shift = ((pages | PER_DOUBLING).ilog2() - PER_DOUBLING.ilog2()) as usize;
    PER_DOUBLING * shift + (pages >> shift)
}

/// Bits 0..24: a run's length, or zero if the slot is empty. Bits 24..64: its first page.
struct RunSlot {
    bits: AtomicU64,
}
blank!(RunSlot { bits });

impl RunSlot {
    const LEN_BITS: u32 = 24;

    #[inline]
    fn unpack(bits: u64) -> Option<Run> {
        let len = bits as usize & ((1 << Self::LEN_BITS) - 1);
        (len != 0).then(|| Run::new(Page((bits >> Self::LEN_BITS) as usize), len))
    }

    #[inline]
    fn peek(&self) -> Option<Run> {
        Self::unpack(self.bits.load(Relaxed))
    }

    /// Fills a slot that its owner knows to be empty.
    #[inline]
    fn put(&self, claim: Claim) {
        let run = claim.into_run();
        // Release pairs with the Acquire in `take`.
        self.bits.store((run.start.0 << Self::LEN_BITS | run.len()) as u64, Release);
    }

    #[inline]
    fn take(&self) -> Option<Claim> {
        // SAFETY: a claim was put here, and one swap gets it.
        Self::unpack(self.bits.swap(0, Acquire)).map(|run| unsafe { Claim::assume(run) })
    }
}

/// A count that the owner changes without a locked instruction, and that others may lower.
struct Gauge {
    by_owner: AtomicUsize,
    drained: AtomicUsize,
}
blank!(Gauge { by_owner, drained });

impl Gauge {
    #[inline]
    fn change(&self, added: usize, removed: usize) {
        self.by_owner
            .store(self.by_owner.load(Relaxed).wrapping_add(added).wrapping_sub(removed), Relaxed);
    }

    #[inline]
    fn get(&self) -> usize {
        // A drain can be counted just before the addition that it undoes.
        self.by_owner.load(Relaxed).wrapping_sub(self.drained.load(Relaxed)).cast_signed().max(0)
            as usize
    }
}

#[repr(C, align(64))]
pub struct Stash {
    /// Large blocks. They keep their entries in the page map.
    blocks: [[RunSlot; STASH_WAYS]; SHELVES],
    block_pages: Gauge,
    /// Pages to cut spans from, taken together so that a thread's spans lie together.
    supply: RunSlot,
    span_count: Gauge,
    /// Spans that were empty when they came here. They stay on the free list, and may be in use again.
    spans: [AtomicU32; PARKED_SPANS],
}
blank!(Stash { blocks, block_pages, supply, span_count, spans });

impl Stash {
    pub fn block_pages(&self) -> usize {
        self.block_pages.get()
    }

    /// About how many pages its spans would give, if they are all still empty.
    pub fn span_pages(&self) -> usize {
        self.span_count.get() * (SPAN_BYTES / PAGE)
    }

    pub fn drain_blocks(&self, mut release: impl FnMut(Claim)) {
        let full = self.blocks.as_flattened().iter().filter(|slot| slot.peek().is_some());
        for claim in full.filter_map(RunSlot::take) {
            self.block_pages.drained.fetch_add(claim.run().len(), Relaxed);
            release(claim);
        }
    }

    pub fn drain_spans(&self, mut unpark: impl FnMut(Id)) {
        let full = self.spans.iter().filter(|slot| slot.load(Relaxed) != 0);
        // Acquire pairs with the Release in `park`.
        for id in full.filter_map(|slot| Id::from_bits(slot.swap(0, Acquire))) {
            self.span_count.drained.fetch_add(1, Relaxed);
            unpark(id);
        }
    }

    pub fn take_supply(&self) -> Option<Claim> {
        self.supply.peek().and_then(|_| self.supply.take())
    }

    /// The blocks, the supply and the spans, while no thread changes them. For the checker.
    pub fn contents(&self) -> (impl Iterator<Item = Run>, Option<Run>, impl Iterator<Item = Id>) {
        let spans = self.spans.iter().filter_map(|slot| Id::from_bits(slot.load(Relaxed)));
        (self.blocks.as_flattened().iter().filter_map(RunSlot::peek), self.supply.peek(), spans)
    }
}

/// The owner's notes on its stash. A slot that they call empty is; one that they call full may
/// have been drained.
pub struct Shelves {
    /// A bit for each shelf that has a full slot.
    stocked: Cell<u64>,
    /// A bit for each full slot of a shelf.
    ways: [Cell<u8>; SHELVES],
    pub pace: Pace,
    pub seeker: Seeker,
    /// The pages to ask for in the next supply.
    supply: Cell<usize>,
    next_span: Cell<usize>,
}
blank!(Shelves { stocked, ways, pace, seeker, supply, next_span });

impl Shelves {
    pub fn reset(&self) {
        self.pace.reset();
        self.seeker.reset();
        self.supply.set(0);
    }

    #[inline]
    fn set_ways(&self, shelf: usize, ways: u8) {
        self.ways[shelf].set(ways);
        self.stocked.set(self.stocked.get() & !(1 << shelf) | u64::from(ways != 0) << shelf);
    }
}

impl Local<'_> {
    /// Takes a stashed block of `least` to `most` pages, as short as can be found.
    #[inline]
    pub(super) fn take_block(self, least: usize, most: usize) -> Option<Claim> {
        if least > STASH_LONGEST {
            return None;
        }
        let mut shelves =
            self.shelves().stocked.get() & ((2 << shelf_of(most)) - (1 << shelf_of(least)));
        while shelves != 0 {
            let shelf = shelves.trailing_zeros() as usize;
            let mut ways = self.shelves().ways[shelf].get();
            while ways != 0 {
                // The highest first: it was freed last, and is likeliest to be in the CPU's cache.
                let way = ways.ilog2() as usize;
                ways ^= 1 << way;
                let run = self.cache().stash.blocks[shelf][way].peek();
                if run.is_none_or(|run| (least..=most).contains(&run.len()))
                    && let Some(claim) = self.take_from(shelf, way)
                {
                    return Some(claim);
                }
            }
            shelves &= shelves - 1;
        }
        None
    }

    /// Takes a block of `least` to twice as many pages, from a shelf on which any block will do.
    /// With no lengths to compare, it has no branch that is hard to predict.
    #[inline]
    pub(super) fn take_loose_block(self, least: usize) -> Option<Claim> {
        if least > STASH_LONGEST {
            return None;
        }
        let (notes, own) = (self.shelves(), shelf_of(least));
        let above = notes.stocked.get() & (((1 << (PER_DOUBLING - 1)) - 1) << (own + 1));
        let shelf =
            (above != 0 && least >= PER_DOUBLING).then(|| above.trailing_zeros() as usize)?;
        self.take_from(shelf, notes.ways[shelf].get().checked_ilog2()? as usize)
    }

    /// Empties a slot that the notes call full.
    #[inline]
    fn take_from(self, shelf: usize, way: usize) -> Option<Claim> {
        let (stash, notes) = (&self.cache().stash, self.shelves());
        notes.set_ways(shelf, notes.ways[shelf].get() & !(1 << way));
        let claim = stash.blocks[shelf][way].take()?;
        stash.block_pages.change(0, claim.run().len());
        Some(claim)
    }

    /// Stashes a block, within a `budget` of pages. Whatever has to go instead, that block or
    /// others, is passed to `release`.
    #[inline]
    pub(super) fn put_block(self, claim: Claim, budget: usize, mut release: impl FnMut(Claim)) {
        let (stash, notes, pages) = (&self.cache().stash, self.shelves(), claim.run().len());
        if pages > STASH_LONGEST.min(budget) {
            return release(claim);
        }
        if stash.block_pages.get() + pages > budget {
            // Starting over keeps sizes that are no longer asked for from filling the budget.
            self.drain_blocks(&mut release);
        }
        let shelf = shelf_of(pages);
        let mut way = notes.ways[shelf].get().trailing_ones() as usize;
        if way >= STASH_WAYS {
            way = claim.run().start.scatter() % STASH_WAYS;
            self.take_from(shelf, way).into_iter().for_each(release);
        }
        notes.set_ways(shelf, notes.ways[shelf].get() | 1 << way);
        stash.block_pages.change(pages, 0);
        stash.blocks[shelf][way].put(claim);
    }

    /// As [`Stash::drain_blocks`], for the owner, whose notes say where they are.
    #[inline(never)]
    fn drain_blocks(self, mut release: impl FnMut(Claim)) {
        let notes = self.shelves();
        while let Some(shelf) = notes.stocked.get().checked_ilog2() {
            let way = notes.ways[shelf as usize].get().trailing_zeros();
            self.take_from(shelf as usize, way as usize).into_iter().for_each(&mut release);
        }
    }

    /// Keeps a span that the caller may retire. Returns the one that it displaces.
    pub(super) fn park(self, span: Id) -> Option<Id> {
        let (stash, turn) = (&self.cache().stash, self.shelves().next_span.get());
        self.shelves().next_span.set((turn + 1) % PARKED_SPANS);
        // Release pairs with the Acquire in `drain_spans`.
        let displaced = Id::from_bits(stash.spans[turn % PARKED_SPANS].swap(span.bits(), Release));
        stash.span_count.change(usize::from(displaced.is_none()), 0);
        displaced
    }

    /// How many pages to take for a span of `pages` and those after it. It doubles with use.
    pub(super) fn next_supply(self, pages: usize) -> usize {
        let supply = self.shelves().supply.get().max(pages);
        self.shelves().supply.set(SPAN_SUPPLY.min(2 * supply));
        supply
    }

    /// Keeps what is left of a supply, after [`Stash::take_supply`] has emptied the slot.
    pub(super) fn put_supply(self, claim: Claim) {
        self.cache().stash.supply.put(claim);
    }
}
