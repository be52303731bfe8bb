//! A span: a run of pages cut into blocks of one class, and the protocol on its descriptor.
//!
//! A bitmap says which blocks are free and a count says how many may be taken. A thread that frees
//! sets bits and then adds to the count; one that allocates subtracts from the count and then takes
//! bits. So whoever has reserved finds its bits, and a full count means that nobody holds a block.

use super::class::Class;
use super::geometry::SPAN_BLOCKS;
use super::pages::{Claim, Page, Run};
use super::slab::Record;
use crate::os::{blank, fatal};
use crate::sync::{AcqRel, Acquire, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Relaxed, Release};

pub const SPAN_WORDS: usize = SPAN_BLOCKS / 64;

/// Bits 0..16 count the free blocks that nobody has reserved. The flags follow.
#[derive(Clone, Copy, Debug)]
pub struct State(u32);

impl State {
    /// The span is on a free list, or with the one thread that will put it there or clear this.
    const LINKED: u32 = 1 << 16;
    /// The span was empty, and one thread or one stash has the right to retire it.
    const PARKED: u32 = 1 << 17;
    /// The pages are gone. The descriptor is reused once it comes off its list.
    const RETIRED: u32 = 1 << 18;
    /// Blocks have been allocated since the reclaimer last looked.
    const USED: u32 = 1 << 19;

    #[inline]
    pub fn count(self) -> usize {
        usize::from(self.0 as u16)
    }

    #[inline]
    pub fn is_linked(self) -> bool {
        self.0 & Self::LINKED != 0
    }

    #[inline]
    pub fn is_parked(self) -> bool {
        self.0 & Self::PARKED != 0
    }

    #[inline]
    pub fn is_retired(self) -> bool {
        self.0 & Self::RETIRED != 0
    }
}

/// What the thread that took a span off a list may take from it.
pub enum Reservation {
    Retired,
    /// With `more`, the span has further blocks, and the thread must link it again.
    Blocks {
        count: usize,
        more: bool,
    },
}

/// What a thread must do after it has returned blocks.
#[must_use]
pub struct Duties {
    /// Put the span on a list.
    pub link: bool,
    /// Call [`Span::unpark`], or leave the span where somebody will.
    pub park: bool,
}

/// A span's descriptor. The fields that describe it are fixed from `open` until it is retired, and
/// are read only by a thread that holds a block, a reservation or one of the flags.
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
        let blocks = class.span_blocks();
        for (index, word) in self.words().iter().enumerate() {
            word.store(u64::MAX >> (64 * (index + 1)).saturating_sub(blocks), Relaxed);
        }
        // Release pairs with the Acquire in `reserve_unused`, which reaches spans by number.
        self.state.swap(blocks as u32 | State::LINKED | State::USED, Release);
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
        &self.free[..self.class().span_blocks().div_ceil(64).min(SPAN_WORDS)]
    }

    /// Reserves up to `most` blocks of a span that the caller took off a list.
    #[inline]
    pub fn reserve(&self, most: usize) -> Reservation {
        let step = |bits| {
            let count = State(bits).count();
            let unlink = if count <= most { State::LINKED } else { 0 };
            Some((bits - count.min(most) as u32) & !unlink | State::USED)
        };
        // Acquire pairs with the Release in `add_free` and `unpark`: the bits are there, or the
        // descriptor is done with. Release hands the link to the `add_free` that links it next.
        let (Ok(bits) | Err(bits)) = self.state.fetch_update(AcqRel, Relaxed, step);
        let count = State(bits).count();
        if State(bits).is_retired() {
            return Reservation::Retired;
        }
        Reservation::Blocks { count: count.min(most), more: count > most }
    }

    /// Reserves every free block of a span that anyone may be using, and says how many.
    pub fn reserve_unused(&self) -> usize {
        let all = |bits| (State(bits).count() > 0).then(|| bits - State(bits).count() as u32);
        // Acquire pairs with the Release in `open` and `add_free`.
        self.state.fetch_update(Acquire, Relaxed, all).map_or(0, |bits| State(bits).count())
    }

    /// Whether a span that the caller took off a list is retired.
    pub fn is_reusable(&self) -> bool {
        // Acquire pairs with the Release in `unpark`.
        // Unmodelled Acquire: like that Release, it only keeps loads from reading later stores.
        State(self.state.load(Acquire)).is_retired()
    }

    /// Whether blocks have been allocated since the last call.
    pub fn take_used(&self) -> bool {
        self.state().0 & State::USED != 0
            && self.state.fetch_and(!State::USED, Relaxed) & State::USED != 0
    }

    /// Takes `count` reserved blocks, lowest first, and passes them on a word at a time: its
    /// number, the bits, and how many they are.
    #[inline]
    pub fn take_bits(&self, mut count: usize, mut taken: impl FnMut(usize, u64, usize)) {
        // One pass is enough unless another thread takes bits too, and then that one is progressing.
        while count > 0 {
            for (index, word) in self.words().iter().enumerate() {
                let mut mine = 0;
                let take = |bits| {
                    (bits != 0).then(|| {
                        mine = lowest_ones(bits, count);
                        bits ^ mine
                    })
                };
                // Acquire pairs with the Release in `put_bits`. The count does not cover these
                // blocks: they may be newer than the ones that were reserved.
                if word.fetch_update(Acquire, Relaxed, take).is_ok() {
                    let ones = mine.count_ones() as usize;
                    taken(index, mine, ones);
                    count -= ones;
                    if count == 0 {
                        return;
                    }
                }
            }
        }
    }

    /// Whether the span's `block`th block is marked free. For a live block's owner it never is.
    #[inline]
    pub fn is_free(&self, block: usize) -> bool {
        self.free[block / 64 % SPAN_WORDS].load(Relaxed) >> (block % 64) & 1 != 0
    }

    /// Marks the caller's blocks free. They must then be counted with [`add_free`](Self::add_free).
    #[inline]
    pub fn put_bits(&self, index: usize, bits: u64) {
        // Release pairs with the Acquire in `take_bits`.
        let twice = self.free[index % SPAN_WORDS].fetch_or(bits, Release) & bits;
        if twice != 0 {
            let block = 64 * index + twice.trailing_zeros() as usize;
            fatal("a block was freed twice", self.start().addr() + block * self.class().size());
        }
    }

    /// Counts `count` blocks of the span's `class` as free. After this the caller holds only what
    /// the result says.
    #[inline]
    pub fn add_free(&self, class: Class, count: usize) -> Duties {
        let is_empty = |bits| State(bits).count() + count == class.span_blocks();
        let step = |bits| {
            Some(
                (bits + count as u32)
                    | State::LINKED
                    | if is_empty(bits) { State::PARKED } else { 0 },
            )
        };
        // Release publishes the bits to `reserve`, and the blocks to `unpark`. Acquire takes over
        // the link from the `reserve` that cleared LINKED.
        let (Ok(bits) | Err(bits)) = self.state.fetch_update(AcqRel, Relaxed, step);
        Duties { link: !State(bits).is_linked(), park: is_empty(bits) && !State(bits).is_parked() }
    }

    /// Uses the right to retire the span, and returns its pages if it is still empty.
    pub fn unpark(&self) -> Option<Claim> {
        let (run, blocks) = (self.run(), self.class().span_blocks());
        let is_empty = |bits| State(bits).count() == blocks;
        let step = |bits| {
            Some(if is_empty(bits) {
                State::LINKED | State::RETIRED
            } else {
                bits & !State::PARKED
            })
        };
        // Acquire takes over every block from `add_free`. Release lets `reserve` reuse the descriptor.
        // Unmodelled Release: it keeps the loads above from seeing the next `open`, and loom never
        // lets a load read a later store.
        let (Ok(bits) | Err(bits)) = self.state.fetch_update(AcqRel, Relaxed, step);
        // SAFETY: nobody holds a block, and with the count at zero nobody can reserve one.
        is_empty(bits).then(|| unsafe { Claim::assume(run) })
    }
}

/// The lowest `count` ones of `bits`, or all of them.
#[inline]
fn lowest_ones(bits: u64, count: usize) -> u64 {
    if count >= 64 || bits.count_ones() as usize <= count {
        return bits;
    }
    bits ^ (0..count).fold(bits, |rest, _| rest & (rest - 1))
}
