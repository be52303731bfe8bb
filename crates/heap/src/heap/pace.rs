//! How much a thread may stash, and how it clears blocks, by what it has been doing.
//!
//! A stash saves calls to the pool, but scatters the program's writes over more pages than the
//! pool's lowest fit would, and so out of the CPU's cache. It is therefore small unless those calls
//! are a noticeable part of the thread's time, or collide with other threads'.

use core::time::Duration;

use super::tuning::{
    BULK_ZEROS, MISSES_PER_LOOK, RARE_MISSES, STASH_PAGES, STASH_PAGES_LEAST, STASH_PAGES_SPARSE,
    STASH_RAMP, THICK_MISSES,
};
use crate::os::blank;
use crate::sync::Cell;

pub struct Pace {
    /// The pages of large blocks that the thread has earned the right to keep.
    budget: Cell<usize>,
    /// What the budget may rise to, in a program that writes its blocks.
    ceiling: Cell<usize>,
    /// Requests that the stash could not serve.
    misses: Cell<usize>,
    /// The clock at the last look, in nanoseconds.
    last_look: Cell<u64>,
    /// Pages of zeros asked for since the last free of a large block.
    zeroed: Cell<usize>,
}
blank!(Pace { budget, ceiling, misses, last_look, zeroed });

impl Pace {
    pub fn reset(&self) {
        [&self.budget, &self.misses, &self.zeroed].iter().for_each(|count| count.set(0));
        self.ceiling.set(STASH_PAGES_LEAST);
        self.last_look.set(0);
    }

    /// Counts the free of a block of `pages`, and returns the stash's budget.
    #[inline]
    pub fn note_free(&self, pages: usize, sparse: bool) -> usize {
        let most = if sparse { STASH_PAGES_SPARSE } else { self.ceiling.get() };
        let budget = most.min(self.budget.get() + STASH_RAMP.of(pages));
        self.budget.set(budget);
        self.zeroed.set(0);
        budget
    }

    /// Counts a request that the stash could not serve, and says how many there have been.
    pub fn note_miss(&self, crowded: bool, now: impl FnOnce() -> Duration) -> usize {
        let misses = self.misses.get().wrapping_add(1);
        self.misses.set(misses);
        if crowded {
            self.ceiling.set(STASH_PAGES);
        } else if misses % MISSES_PER_LOOK == 1 {
            let now = now().as_nanos() as u64;
            let gap = now.wrapping_sub(self.last_look.get()) / MISSES_PER_LOOK as u64;
            self.last_look.set(now);
            let ceiling = match Duration::from_nanos(gap) {
                gap if gap < THICK_MISSES => 2 * self.ceiling.get(),
                gap if gap > RARE_MISSES => self.ceiling.get() / 2,
                _ => self.ceiling.get(),
            };
            self.ceiling.set(ceiling.clamp(STASH_PAGES_LEAST, STASH_PAGES));
        }
        misses
    }

    /// Counts a request for `pages` of zeros, and says whether they are too many to stay in the
    /// CPU's cache, with those before them.
    pub fn note_zeros(&self, pages: usize) -> bool {
        self.zeroed.set(self.zeroed.get().saturating_add(pages));
        self.zeroed.get() > BULK_ZEROS
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::Blank;

    fn new() -> Pace {
        let pace = Pace::blank();
        pace.reset();
        pace
    }

    /// The budget after many misses that come `gap` apart, each followed by a free.
    fn settle(pace: &Pace, gap: Duration, crowded: bool) -> usize {
        let step = |_, _| {
            let now = Duration::from_nanos(pace.last_look.get()) + gap * MISSES_PER_LOOK as u32;
            pace.note_miss(crowded, || now);
            pace.note_free(256, false)
        };
        (0..2048).fold(0, step)
    }

    #[test]
    fn the_stash_follows_how_often_it_misses() {
        let pace = new();
        assert_eq!(settle(&pace, 2 * THICK_MISSES, false), STASH_PAGES_LEAST);
        assert_eq!(settle(&pace, THICK_MISSES / 2, false), STASH_PAGES);
        assert_eq!(settle(&pace, 2 * THICK_MISSES, false), STASH_PAGES);
        assert_eq!(settle(&pace, 2 * RARE_MISSES, false), STASH_PAGES_LEAST);
    }

    #[test]
    fn a_crowded_thread_gets_the_whole_stash() {
        assert_eq!(settle(&new(), 2 * RARE_MISSES, true), STASH_PAGES);
    }

    #[test]
    fn zeros_are_in_bulk_only_until_the_next_free() {
        let pace = new();
        assert!(!pace.note_zeros(BULK_ZEROS));
        assert!(pace.note_zeros(1) && pace.note_zeros(usize::MAX));
        pace.note_free(1, false);
        assert!(!pace.note_zeros(1));
    }
}
