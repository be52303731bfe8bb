//! The flag that gives a large heap one reclaimer thread, and a small one none.

use crate::os::blank;
use crate::policy::tuning::SMALL_HEAP;
use crate::sync::{Acquire, AtomicBool, AtomicU8, Relaxed, Release};

/// Every slow call reads it, so it has a cache line to itself.
#[repr(align(64))]
pub struct Demand {
    state: AtomicU8,
    /// There is work that cannot wait for the thread's next tick. It publishes nothing.
    is_urgent: AtomicBool,
}
blank!(Demand { state, is_urgent });

impl Demand {
    /// The heap has grown while large, since the thread last looked.
    const WANTED: u8 = 1;
    const RUNNING: u8 = 2;

    /// Asks for the thread if the heap, which has just grown, is large at `resident` pages.
    pub(super) fn note_growth(&self, resident: usize) {
        if resident >= SMALL_HEAP {
            // Release pairs with `should_stop` and `reset`, which then see the growth.
            self.state.fetch_or(Self::WANTED, Release);
        }
    }

    /// Whether a thread is wanted and none runs.
    #[inline]
    pub fn is_due(&self) -> bool {
        self.state.load(Relaxed) == Self::WANTED
    }

    pub(super) fn urge(&self) {
        self.is_urgent.store(true, Relaxed);
    }

    /// Whether the thread should be woken.
    #[inline]
    pub fn is_urgent(&self) -> bool {
        self.is_urgent.load(Relaxed)
    }

    /// Whether the caller must wake the thread now.
    pub fn take_urge(&self) -> bool {
        self.is_urgent() && self.is_urgent.swap(false, Relaxed)
    }

    /// Whether the caller must start the thread now. One caller is told so.
    pub fn take_start(&self) -> bool {
        let running = Self::WANTED | Self::RUNNING;
        self.state.compare_exchange(Self::WANTED, running, Relaxed, Relaxed).is_ok()
    }

    /// Records that there is no thread. One is due again at once if the heap is large.
    pub(crate) fn reset(&self, resident: impl FnOnce() -> usize) {
        // Acquire pairs with `note_growth`: whoever erases a request sees the growth behind it.
        self.state.swap(0, Acquire);
        self.note_growth(resident());
    }

    /// Whether the thread must exit now. A request that races with this keeps it running.
    pub(crate) fn should_stop(&self, resident: impl FnOnce() -> usize) -> bool {
        self.state.swap(Self::RUNNING, Acquire);
        resident() < SMALL_HEAP
            && self.state.compare_exchange(Self::RUNNING, 0, Relaxed, Relaxed).is_ok()
    }
}
