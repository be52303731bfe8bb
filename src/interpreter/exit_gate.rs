//! Keeps an interpreter from exiting under the threads that call into it to drop storages' owners.

use crate::sync::{Acquire, AtomicUsize, Relaxed, Release, const_fn};

/// How many threads are inside, and whether the gate is closed. No call waits, so any thread may enter,
/// whatever it holds.
pub struct ExitGate(AtomicUsize);

const CLOSED: usize = 1 << (usize::BITS - 1);

impl ExitGate {
    const_fn! {
        /// An open gate.
        pub fn open() -> Self {
            Self(AtomicUsize::new(0))
        }
    }

    /// Runs `call` inside the gate, unless that is closed.
    #[inline]
    pub fn unless_closed(&self, call: impl FnOnce()) {
        // All are changes of one word, so either `close` counts this thread, or this thread sees it.
        if self.0.fetch_add(1, Relaxed) & CLOSED == 0 {
            call();
        }
        // Release pairs with `is_deserted`.
        self.0.fetch_sub(1, Release);
    }

    /// Lets no more threads in.
    pub fn close(&self) {
        self.0.fetch_or(CLOSED, Relaxed);
    }

    /// Whether it is closed, and every call that got in is over.
    pub fn is_deserted(&self) -> bool {
        // Acquire pairs with `unless_closed`.
        self.0.load(Acquire) == CLOSED
    }
}
