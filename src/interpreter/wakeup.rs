//! Asks another thread to drain a queue, with at most one request on its way.

use crate::sync::{Acquire, AtomicBool, Relaxed, Release, const_fn};

/// Whether a request is on its way.
pub struct Wakeup(AtomicBool);

impl Wakeup {
    const_fn! {
        /// One with no request.
        pub fn idle() -> Self {
            Self(AtomicBool::new(false))
        }
    }

    /// Calls `send` unless a request is on its way. `send` returns whether it could send one.
    pub fn request(&self, send: impl FnOnce() -> bool) {
        // Release pairs with `receive`.
        if !self.0.swap(true, Release) && !send() {
            self.0.store(false, Relaxed);
        }
    }

    /// For the thread that got the request. It then sees what was queued by all who sent none.
    pub fn receive(&self) {
        // Acquire pairs with `request`.
        self.0.swap(false, Acquire);
    }
}
