//! The handshake between the reclaimer thread and a caller that needs the process to be without it.
//!
//! Sleeping, waking and starting a thread are the caller's, so that loom can stand in for them.

use crate::heap::Heap;
use crate::os::Os;
use crate::sync::{Acquire, AtomicU32, AtomicU64, Relaxed, Release, const_fn};

const THREAD: u32 = 1;
const ENDED_EARLY: u32 = 1 << 7;
const HOLD: u32 = 1 << 8;

/// Counts one heap's reclaimers, and the holds that end them and let none start.
pub struct Headcount {
    /// Bits 0..7: reclaimers that are starting, running or ending. Bit 7: a hold has ended one, and
    /// nobody has made up for that. Bits 8..32: holds. One word, so that a start and a hold cannot
    /// miss each other.
    counts: AtomicU32,
    /// The one reclaimer that is no longer counted and that the kernel may still list, or zero.
    ended: AtomicU64,
}

impl Headcount {
    const_fn! {
        /// No thread and no hold.
        pub fn none() -> Self {
            Self { counts: AtomicU32::new(0), ended: AtomicU64::new(0) }
        }
    }

    /// Forgets the threads and holds of the process that this one was forked from.
    pub fn clear(&self) {
        self.counts.store(0, Relaxed);
        self.ended.store(0, Relaxed);
    }

    /// Whether a thread is counted.
    pub fn has_thread(&self) -> bool {
        !self.counts.load(Relaxed).is_multiple_of(ENDED_EARLY)
    }

    /// Calls `spawn` if the thread is due and there is no hold. It says whether it started one.
    pub fn start(&self, heap: &Heap<impl Os>, spawn: impl FnOnce() -> bool) {
        if self.counts.load(Relaxed) >= HOLD || !heap.demand().take_start() {
            return;
        }
        if self.counts.fetch_add(THREAD, Relaxed) < HOLD && spawn() {
            return;
        }
        heap.note_interruption();
        self.counts.fetch_sub(THREAD, Relaxed);
    }

    /// Cuts the thread's sleep short.
    pub fn nudge(&self, wake: impl FnOnce(&AtomicU32)) {
        wake(&self.counts);
    }

    /// Between two ticks: calls `sleep` with the word that a hold changes and its value, unless there
    /// is a hold already. Says whether the thread may go on.
    pub fn rest(&self, heap: &Heap<impl Os>, sleep: impl FnOnce(&AtomicU32, u32)) -> bool {
        let counts = self.counts.load(Relaxed);
        if counts < HOLD {
            sleep(&self.counts, counts);
        }
        let is_held = self.counts.load(Relaxed) >= HOLD;
        if is_held {
            heap.note_interruption();
        }
        !is_held
    }

    /// The last call of the reclaimer `thread`. It outlives the one before, so that a hold has only
    /// one to wait for.
    pub fn end(&self, thread: u64, await_exit: impl FnOnce(u64)) {
        let before = self.ended.swap(thread, Relaxed);
        if before != 0 && before != thread {
            await_exit(before);
        }
        // Release pairs with the Acquire in `hold`: it publishes `ended`, and that a thread is due.
        self.counts.fetch_sub(THREAD, Release);
    }

    /// Returns once no reclaimer is left, and lets none start until [`release`](Self::release). Says
    /// whether there was one.
    pub fn hold(
        &self,
        wake: impl FnOnce(&AtomicU32),
        pause: impl Fn(),
        await_exit: impl FnOnce(u64),
    ) -> bool {
        let was_running = !self.counts.fetch_add(HOLD, Relaxed).is_multiple_of(ENDED_EARLY);
        if was_running {
            self.counts.fetch_or(ENDED_EARLY, Relaxed);
            wake(&self.counts);
        }
        // Acquire pairs with the Release in `end`.
        while !self.counts.load(Acquire).is_multiple_of(ENDED_EARLY) {
            pause();
        }
        let ended = self.ended.load(Relaxed);
        if ended != 0 {
            await_exit(ended);
            let _ = self.ended.compare_exchange(ended, 0, Relaxed, Relaxed);
        }
        was_running
    }

    /// Ends a hold. Says whether it was the last of some that ended a thread, in which case the caller
    /// must make up for that thread.
    pub fn release(&self) -> bool {
        let is_last = |counts| counts / HOLD == 1;
        let step =
            |counts| Some((counts - HOLD) & !(if is_last(counts) { ENDED_EARLY } else { 0 }));
        let (Ok(counts) | Err(counts)) = self.counts.fetch_update(Relaxed, Relaxed, step);
        is_last(counts) && counts & ENDED_EARLY != 0
    }
}
