//! Claiming and releasing runs in the page bitmaps. Free neighbours are one run with no work at all.
//!
//! A page's free bit is its lock, and nobody waits for it. Only its holder changes the page's warm
//! bit, so warm bits are Relaxed, and to anyone else they are hints.

use super::map::{PageMap, Region};
use super::run::{Claim, Page, Run, coalesce};
use crate::heap::geometry::{AtomicBits, Bits, REGION, WORD};
use crate::sync::{Acquire, Relaxed, Release};

/// The free pages that a search may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Warm,
    Cold,
    Any,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Warm, Self::Cold, Self::Any];
}

/// The part of a run that lies in one word of each bitmap.
#[derive(Clone, Copy)]
pub struct Word<'a> {
    region: &'a Region,
    run: Run,
}

impl<'a> Word<'a> {
    #[inline]
    fn of(self, bitmap: &'a [AtomicBits; REGION / WORD]) -> &'a AtomicBits {
        &bitmap[self.run.start.0 % REGION / WORD]
    }

    #[inline]
    fn mask(self) -> Bits {
        Bits::MAX >> (WORD - self.run.len()) << (self.run.start.0 % WORD)
    }

    #[inline]
    pub fn warm(self) -> Bits {
        self.of(&self.region.warm).load(Relaxed) & self.mask()
    }

    #[inline]
    pub fn cold(self) -> Bits {
        self.warm() ^ self.mask()
    }

    #[inline]
    pub fn stale(self) -> Bits {
        self.of(&self.region.stale).load(Relaxed) & self.mask()
    }

    #[inline]
    pub fn free(self, kind: Kind) -> Bits {
        let free = self.of(&self.region.free).load(Relaxed) & self.mask();
        match kind {
            Kind::Warm if free != 0 => free & self.warm(),
            Kind::Cold if free != 0 => free & self.cold(),
            _ => free,
        }
    }

    /// The runs of ones in `bits`.
    #[inline]
    pub fn runs(self, mut bits: Bits) -> impl Iterator<Item = Run> {
        let base = self.run.start.floor(WORD);
        core::iter::from_fn(move || {
            let start = (bits != 0).then(|| bits.trailing_zeros())?;
            let len = (bits >> start).trailing_ones();
            // Adding the run's lowest bit carries through the run and clears it.
            bits &= bits.wrapping_add(1 << start);
            Some(Run::new(base + start as usize, len as usize))
        })
    }
}

impl Region {
    /// The words of `run`, which lies in this region.
    #[inline]
    pub fn words(&self, run: Run) -> impl Iterator<Item = Word<'_>> {
        run.cut(WORD).map(|run| Word { region: self, run })
    }
}

impl PageMap {
    /// The words of `run`, up to the first that the map does not cover.
    #[inline]
    pub fn words(&self, run: Run) -> impl Iterator<Item = Word<'_>> {
        run.cut(WORD).map_while(|run| Some(Word { region: self.find_region(run.start)?, run }))
    }

    /// How many pages of `run` are picked.
    #[inline]
    pub fn count(&self, run: Run, pick: impl Fn(Word<'_>) -> Bits) -> usize {
        self.words(run)
            .map(pick)
            .filter(|&bits| bits != 0)
            .map(|bits| bits.count_ones() as usize)
            .sum()
    }

    /// The longest runs of picked pages within `run`.
    pub fn select(&self, run: Run, pick: impl Fn(Word<'_>) -> Bits) -> impl Iterator<Item = Run> {
        coalesce(self.words(run).flat_map(move |word| word.runs(pick(word))))
    }

    /// As much of the start of `run` as is free and of this `kind`.
    pub fn free_prefix(&self, run: Run, kind: Kind) -> Run {
        let mut end = run.start;
        for word in self.words(run) {
            end = end + (word.free(kind) >> (end.0 % WORD)).trailing_ones() as usize;
            if end < word.run.end {
                break;
            }
        }
        Run::between(run.start, end)
    }

    /// How many free pages lie directly before `end`, counting no further than `most`.
    pub fn free_before(&self, end: Page, most: usize) -> usize {
        let mut found = 0;
        while found < most.min(end.0) {
            let last = Run::new(Page(end.0 - found - WORD), WORD);
            let free = self.words(last).next().map_or(0, |word| word.free(Kind::Any));
            found += free.leading_ones() as usize;
            if free != Bits::MAX {
                break;
            }
        }
        found.min(most)
    }

    /// Claims all of `run`, or nothing.
    ///
    /// Words are taken in address order, so of the threads that overlap, the one furthest on wins.
    pub fn claim(&self, run: Run) -> Option<Claim> {
        let mut taken = run.first(0);
        for word in self.words(run) {
            let mask = word.mask();
            let take = |free| (free & mask == mask).then_some(free & !mask);
            // Acquire pairs with the Release in `release`, and takes over the pages.
            // Unmodelled Acquire: the fence in `invalidate` happens to acquire as well.
            if word.of(&word.region.free).fetch_update(Acquire, Relaxed, take).is_err() {
                break;
            }
            if word.stale() != 0 {
                word.of(&word.region.stale).fetch_and(!mask, Relaxed);
            }
            taken.end = word.run.end;
        }
        // SAFETY: this thread cleared the free bits of `taken`.
        let claim = unsafe { Claim::assume(taken) };
        let won = if taken == run {
            Some(claim)
        } else {
            self.release(claim);
            None
        };
        // Also after a loss: the winner may have stopped before it got here, and the summaries
        // would send every search back to its run.
        self.invalidate(run);
        won
    }

    pub fn release(&self, claim: Claim) {
        let run = claim.into_run();
        for word in self.words(run) {
            // Release pairs with the Acquire in `claim`.
            word.of(&word.region.free).fetch_or(word.mask(), Release);
        }
        self.invalidate(run);
    }

    /// Marks `run` warm, and says how many of its pages were not.
    pub fn set_warm(&self, run: Run) -> usize {
        let set = |word: Word<'_>| {
            !word.of(&word.region.warm).fetch_or(word.mask(), Relaxed) & word.mask()
        };
        self.count(run, |word| if word.cold() == 0 { 0 } else { set(word) })
    }

    /// Marks pages that read as zeros cold, and says how many were not.
    pub fn set_cold(&self, run: Run) -> usize {
        self.count(run, |word| {
            word.of(&word.region.warm).fetch_and(!word.mask(), Relaxed) & word.mask()
        })
    }

    /// Marks the pages that are free and warm now as stale. Claiming one clears the mark.
    pub fn mark_stale(&self) {
        for word in self.regions().flat_map(|(region, run)| region.words(run)) {
            let idle = word.free(Kind::Warm);
            if idle != word.stale() {
                word.of(&word.region.stale).store(idle, Relaxed);
            }
        }
    }
}
