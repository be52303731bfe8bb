//! A thread's cache, and the protocol by which another thread empties its bins.
//!
//! # Stealing from the bins
//!
//! A slow path takes the bins' *token*, and so does a thief. Neither waits for it: an owner that cannot
//! have it goes without its bins for that call. A fast path takes nothing, but first reads a *gate*. The
//! thief closes the gate and makes every thread pass a fence. After that the owner can be in the
//! middle of one fast path at most, which touches only the top of one bin. So the thief takes every block
//! below the tops. The gate stays closed until the owner has taken the token and dropped those slots.

mod local;

use core::ops::Deref;

pub use self::local::Local;
use super::bins::Bins;
use super::large_cache::{LargeCache, LargeNotes};
use super::span_reserve::{ReserveNotes, SpanReserve};
use super::stats::ThreadStats;
use super::traps::Traps;
use super::window::Window;
use crate::geometry::SMALL_MAX;
use crate::os::blank;
use crate::pages::SearchCursor;
use crate::records::Record;
use crate::spans::Class;
use crate::sync::{
    Acquire, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Cell, Relaxed, Release, SeqCst, fence,
    sanitizer,
};

/// The states of the token. `ROBBED` is free for the owner alone.
const FREE: u8 = 0;
const OWNER: u8 = 1;
const THIEF: u8 = 2;
const ROBBED: u8 = 3;

/// Why every call of a thread must take a slow path.
#[derive(Clone, Copy)]
pub enum Reason {
    /// The profiler sees every call.
    Observed = 1,
    /// The thread counts its own bytes.
    Counting = 2,
    /// Sampling has started or stopped, and the thread has yet to follow.
    Retune = 4,
}

/// The cells are its owner's, who reaches them through a [`Local`]. The atomics are anyone's.
#[repr(C, align(64))]
pub struct Cache {
    /// The fast paths serve blocks smaller than this: [`SMALL_MAX`], or zero to close them. Any thread
    /// may close it, and only the owner opens it, with the token.
    gate: AtomicUsize,
    /// Frees until the next one is checked.
    countdown: Cell<u32>,
    id: Cell<u32>,
    window: Window,
    token: AtomicU8,
    /// A bit for each [`Reason`].
    reasons: AtomicU8,
    link: AtomicU32,
    /// Which thread owns it, as the registry encodes that.
    owner: AtomicU64,
    stats: ThreadStats,
    cursor: SearchCursor,
    large_notes: LargeNotes,
    reserve_notes: ReserveNotes,
    reserve: SpanReserve,
    bins: Bins,
    large: LargeCache,
    traps: Traps,
}
blank!(Cache {
    gate,
    countdown,
    id,
    window,
    token,
    reasons,
    link,
    owner,
    stats,
    cursor,
    large_notes,
    reserve_notes,
    reserve,
    bins,
    large,
    traps
});

// SAFETY: only a `Local` reaches the cells, and only one thread at a time has one. The exception is the
// slots that a thief reads, which the protocol above keeps the owner from writing.
unsafe impl Sync for Cache {}

impl Record for Cache {
    fn link(&self) -> &AtomicU32 {
        &self.link
    }
}

impl Cache {
    pub(super) fn owner(&self) -> &AtomicU64 {
        &self.owner
    }

    #[inline]
    pub(crate) fn stats(&self) -> &ThreadStats {
        &self.stats
    }

    pub(crate) fn large(&self) -> &LargeCache {
        &self.large
    }

    pub(crate) fn reserve(&self) -> &SpanReserve {
        &self.reserve
    }

    /// The bytes in its bins.
    pub(crate) fn binned_bytes(&self) -> usize {
        self.bins.bytes()
    }

    /// Closes the fast paths for a `reason`, or lets the owner open them at its next miss. Calls that
    /// find them closed are served all the same.
    pub fn set_closed(&self, reason: Reason, closed: bool) {
        if closed {
            self.reasons.fetch_or(reason as u8, Relaxed);
            // Pairs with the fence in `open`: the owner sees the reason, or this store comes after its own.
            fence(SeqCst);
            self.gate.store(0, Relaxed);
        } else {
            self.reasons.fetch_and(!(reason as u8), Relaxed);
        }
    }

    /// Whether `reason` holds.
    #[inline]
    pub fn is_closed_for(&self, reason: Reason) -> bool {
        self.reasons.load(Relaxed) & reason as u8 != 0
    }

    /// For the owner, while it has the token.
    #[cold]
    fn open(&self) {
        self.gate.store(SMALL_MAX, Relaxed);
        // Pairs with the fence in `set_closed`.
        fence(SeqCst);
        if self.reasons.load(Relaxed) != 0 {
            self.gate.store(0, Relaxed);
        }
    }

    /// Takes the token and closes the gate, unless the owner is in a slow path or has been robbed already.
    pub fn begin_theft(&self) -> Option<Theft<'_>> {
        // Acquire pairs with the Release in `OwnBins::drop`.
        self.token.compare_exchange(FREE, THIEF, Acquire, Relaxed).ok()?;
        self.gate.store(0, Relaxed);
        Some(Theft(self))
    }
}

/// The right to empty a cache's bins.
pub struct Theft<'a>(&'a Cache);

impl Theft<'_> {
    /// Passes the blocks that it takes from each bin to `give`.
    ///
    /// # Safety
    ///
    /// Every thread has passed a fence since the theft began.
    pub unsafe fn finish(self, mut give: impl FnMut(Class, &[Cell<usize>])) {
        sanitizer::note_fence_of_all_threads();
        Class::all().for_each(|class| give(class, self.0.bins.steal(class)));
    }
}

impl Drop for Theft<'_> {
    fn drop(&mut self) {
        // Release pairs with the Acquire in `Local::bins`, after which the owner writes the slots.
        self.0.token.store(ROBBED, Release);
    }
}

/// A thread's own bins, with the token.
pub struct OwnBins<'a>(&'a Cache);

impl Deref for OwnBins<'_> {
    type Target = Bins;

    #[inline]
    fn deref(&self) -> &Bins {
        &self.0.bins
    }
}

impl Drop for OwnBins<'_> {
    #[inline]
    fn drop(&mut self) {
        // Release pairs with the Acquire in `begin_theft`.
        self.0.token.store(FREE, Release);
    }
}
