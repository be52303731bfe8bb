//! A span: a run of pages cut into blocks of one class, and the protocol on its descriptor.
//!
//! A bitmap says which blocks are free. Any thread may set bits, and one at a time, the *holder*,
//! clears them. Each word of the bitmap has a *level*: 0 with no bit set, 2 with all, otherwise 1.
//! The state word has the sum of the levels, and a thread that changes a level adds the change
//! afterwards. So most frees write one word, however scattered they are.
//!
//! While there is no holder the sum can only be too low. Above zero it therefore proves that a block
//! is free, and at its highest that all are, and that no thread has a change left to add.

mod hold;
mod state;

pub use self::hold::Refusal;
use self::state::State;
use super::class::Class;
use super::geometry::SPAN_BLOCKS;
use super::pages::{Claim, Page, Run};
use super::slab::Record;
use crate::os::{blank, fatal};
use crate::sync::{AcqRel, Acquire, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Relaxed, Release};

pub const SPAN_WORDS: usize = SPAN_BLOCKS / 64;

/// A sum of levels, or a change in one.
pub type Levels = i32;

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
pub struct Duties {
    /// Put the span on a list.
    pub link: bool,
    /// Call [`Span::unpark`], or leave the span where somebody will.
    pub park: bool,
}

/// A span's descriptor. The fields that describe it are fixed from `open` until it is retired, and
/// are relied on only by a thread that has a block, a change of level to add, or one of the flags.
#[repr(C, align(64))]
pub struct Span {
    state: AtomicU32,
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
        // Unmodelled Acquire: like that Release, it only keeps loads from reading later stores.
        State(self.state.load(Acquire)).is_retired()
    }

    /// Whether blocks have been allocated since the last call.
    pub fn take_used(&self) -> bool {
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

    /// Adds what [`put_bits`](Self::put_bits) returned. After this the caller has only its duties.
    #[inline]
    pub fn add(&self, class: Class, change: Levels) -> Duties {
        self.settle(class, |state| state.plus(change))
    }

    /// Applies `change`, and takes on what the span then needs and nobody else is bound to do.
    #[inline]
    fn settle(&self, class: Class, change: impl Fn(State) -> State) -> Duties {
        let duties = |state: State| Duties {
            link: state.levels() > 0 && !state.is_linked(),
            park: state.is_empty(class) && !state.is_parked(),
        };
        let step = |bits| {
            let state = change(State(bits));
            let Duties { link, park } = duties(state);
            Some(state.0 | State(0).with(State::LINKED, link).with(State::PARKED, park).0)
        };
        // Release publishes the bits to `hold`, and the blocks to `unpark`. Acquire takes over the
        // link from whoever cleared LINKED.
        let (Ok(bits) | Err(bits)) = self.state.fetch_update(AcqRel, Relaxed, step);
        duties(change(State(bits)))
    }

    /// Uses the right to retire the span, and returns its pages if it is still empty.
    pub fn unpark(&self) -> Option<Claim> {
        let (run, class) = (self.run(), self.class());
        let step = |bits| match State(bits) {
            state if state.is_empty(class) => Some(State::LINKED | State::RETIRED),
            state => Some(state.with(State::PARKED, false).0),
        };
        // Acquire takes over every block from `settle`. Release lets `hold` reuse the descriptor.
        // Unmodelled Release: it keeps the loads above from seeing the next `open`, and loom never
        // lets a load read a later store.
        let (Ok(bits) | Err(bits)) = self.state.fetch_update(AcqRel, Relaxed, step);
        // SAFETY: nobody has a block, and nobody can hold a retired span to take one.
        State(bits).is_empty(class).then(|| unsafe { Claim::assume(run) })
    }
}
