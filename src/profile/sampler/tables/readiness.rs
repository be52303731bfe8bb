//! Says whether the other tables may be used.

use crate::sync::{Acquire, AtomicU64, Relaxed, Release};

/// What a forked child finds, until it has a log of its own.
const BLANK: u64 = 0;
const PREPARING: u64 = 1;
const READY: u64 = 2;

/// A word that is cleared whenever the live blocks are.
#[derive(Clone, Copy)]
pub struct Readiness<'a>(pub &'a AtomicU64);

impl Readiness<'_> {
    /// If so, the caller sees the tables as they were prepared.
    #[inline]
    pub fn is_ready(self) -> bool {
        // Acquire pairs with `set_ready`.
        self.0.load(Acquire) == READY
    }

    /// Makes the caller the one thread that prepares blank tables, or returns `false`.
    pub fn claim(self) -> bool {
        self.0.compare_exchange(BLANK, PREPARING, Relaxed, Relaxed).is_ok()
    }

    pub fn set_ready(self) {
        // Release pairs with `is_ready`.
        self.0.store(READY, Release);
    }
}
