//! A span's descriptor, and the steps by which blocks come back to it and it is retired.

use super::state::{Levels, State};
use crate::geometry::SPAN_BLOCKS;
use crate::os::{blank, fatal};
use crate::pages::{Claim, Page, Run};
use crate::records::Record;
use crate::spans::class::Class;
use crate::sync::{AcqRel, Acquire, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Relaxed, Release};

pub const SPAN_WORDS: usize = SPAN_BLOCKS / 64;

/// The level of the `index`th word of a span of `class`, if it holds `bits`.
#[inline]
pub fn level(class: Class, index: usize, bits: u64) -> Levels {
    Levels::from(bits != 0) + Levels::from(bits == all_bits(class, index))
}

/// The bits that stand for blocks in that word.
#[inline]
fn all_bits(class: Class, index: usize) -> u64 {
    u64::MAX >> ((64 * (index + 1)).saturating_sub(class.span_blocks()) % 64)
}

/// What a thread must do after it has changed a span's state.
#[must_use]
pub struct Actions {
    /// Put the span on a list.
    pub link: bool,
    /// Call [`Span::unpark`], or leave the span where somebody will.
    pub park: bool,
}

/// A span's descriptor. The fields that describe it are fixed from `open` until it is retired, and
/// are relied on only by a thread that has a block, a change of level to add, or one of the flags.
#[repr(C, align(64))]
pub struct Span {
    pub(super) state: AtomicU32,
    link: AtomicU32,
    start: AtomicUsize,
    class: AtomicU8,
    /// The shard that last allocated from it, and gets it back.
    shard: AtomicU8,
    free: [AtomicU64; SPAN_WORDS],
}
blank!(Span { state, link, start, class, shard, free });

impl Record for Span {
    fn link(&self) -> &AtomicU32 {
        &self.link
    }
}

impl Span {
    /// Makes the caller's unused descriptor an empty span, as if just taken off a list.
    pub fn open(&self, pages: Claim, class: Class) {
        self.start.store(pages.into_run().start.0, Relaxed);
        self.class.store(class.index() as u8, Relaxed);
        for (index, word) in self.words().iter().enumerate() {
            word.store(all_bits(class, index), Relaxed);
        }
        let state = State(State::LINKED | State::USED).plus(2 * class.span_words() as Levels);
        // Release pairs with the Acquire in `hold_in_place`, which reaches spans by number.
        self.state.swap(state.0, Release);
    }

    #[inline]
    pub fn class(&self) -> Class {
        Class::from_index(self.class.load(Relaxed))
    }

    #[inline]
    pub fn is_of(&self, class: Class) -> bool {
        usize::from(self.class.load(Relaxed)) == class.index()
    }

    #[inline]
    pub fn start(&self) -> Page {
        Page(self.start.load(Relaxed))
    }

    #[inline]
    pub fn run(&self) -> Run {
        Run::new(self.start(), self.class().span_pages())
    }

    #[inline]
    pub fn shard(&self) -> u8 {
        self.shard.load(Relaxed)
    }

    #[inline]
    pub fn set_shard(&self, shard: u8) {
        self.shard.store(shard, Relaxed);
    }

    pub fn state(&self) -> State {
        State(self.state.load(Relaxed))
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        &self.free[..self.class().span_words().min(SPAN_WORDS)]
    }

    /// Whether the span's `block`th block is marked free. For a live block's owner it never is.
    #[inline]
    pub fn is_free(&self, block: usize) -> bool {
        self.free[block / 64 % SPAN_WORDS].load(Relaxed) >> (block % 64) & 1 != 0
    }

    /// How many blocks are marked free. To a thread that is not the holder it is only a guess.
    pub fn free_blocks(&self) -> usize {
        self.words().iter().map(|word| word.load(Relaxed).count_ones() as usize).sum()
    }

    /// Whether a span that the caller took off a list is retired.
    pub fn is_reusable(&self) -> bool {
        // Acquire pairs with the Release in `unpark`.
        State(self.state.load(Acquire)).is_retired()
    }

    /// Whether at least half of it is free, and no block has been taken since the last call.
    pub fn is_sparse_and_unused(&self) -> bool {
        self.state().levels() > 0
            && !self.take_used()
            && 2 * self.free_blocks() >= self.class().span_blocks()
    }

    fn take_used(&self) -> bool {
        self.state().has(State::USED)
            && State(self.state.fetch_and(!State::USED, Relaxed)).has(State::USED)
    }

    /// Marks the caller's blocks free, in the `index`th word of a span of `class`. Unless the change
    /// of level is zero, it must be passed to [`add`](Self::add). If it is, the span may be gone.
    #[inline]
    #[must_use]
    pub fn put_bits(&self, class: Class, index: usize, bits: u64) -> Levels {
        // Release pairs with the Acquire in `Hold::take` and `Hold::free_bits`. Acquire takes over
        // the blocks of the frees that changed no level, for `add` to pass on to `unpark`.
        let old = self.free[index % SPAN_WORDS].fetch_or(bits, AcqRel);
        if old & bits != 0 {
            let block = 64 * index + (old & bits).trailing_zeros() as usize;
            fatal("a block was freed twice", self.start().addr() + block * class.size());
        }
        Levels::from(old == 0) + Levels::from(old | bits == all_bits(class, index))
    }

    /// Adds what [`put_bits`](Self::put_bits) returned. After this the caller has only its actions.
    #[inline]
    pub fn add(&self, class: Class, change: Levels) -> Actions {
        self.settle(class, |state| state.plus(change))
    }

    /// Applies `change`, and takes on what the span then needs and nobody else is bound to do.
    #[inline]
    pub(super) fn settle(&self, class: Class, change: impl Fn(State) -> State) -> Actions {
        let actions = |state: State| Actions {
            link: state.levels() > 0 && !state.is_linked(),
            park: state.is_empty(class) && !state.is_parked(),
        };
        let step = |bits| {
            let state = change(State(bits));
            let Actions { link, park } = actions(state);
            Some(state.0 | State(0).with(State::LINKED, link).with(State::PARKED, park).0)
        };
        // Release publishes the bits to `hold`, and the blocks to `unpark`. Acquire takes over the
        // link from whoever cleared LINKED.
        let (Ok(bits) | Err(bits)) = self.state.fetch_update(AcqRel, Relaxed, step);
        actions(change(State(bits)))
    }

    /// Uses the right to retire the span, and returns its pages if it is still empty.
    pub fn unpark(&self) -> Option<Claim> {
        let (run, class) = (self.run(), self.class());
        let step = |bits| match State(bits) {
            state if state.is_empty(class) => Some(State::LINKED | State::RETIRED),
            state => Some(state.with(State::PARKED, false).0),
        };
        // Acquire takes over every block from `settle`. Release pairs with `hold` and `is_reusable`,
        // so that the loads above never see the next `open`.
        let (Ok(bits) | Err(bits)) = self.state.fetch_update(AcqRel, Relaxed, step);
        // SAFETY: nobody has a block, and nobody can hold a retired span to take one.
        State(bits).is_empty(class).then(|| unsafe { Claim::assume(run) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::Blank;

    #[test]
    fn only_the_block_that_was_freed_is_marked_free() {
        let class = Class::nth(0).unwrap();
        for freed in [3, 67, class.span_blocks() - 1] {
            let span = Span::blank();
            assert_eq!(span.put_bits(class, freed / 64, 1 << (freed % 64)), 1);
            assert!((0..class.span_blocks()).all(|block| span.is_free(block) == (block == freed)));
        }
    }
}
