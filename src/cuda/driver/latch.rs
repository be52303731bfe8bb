//! A flag that is set once, to say that something is over.

use crate::sync::{Acquire, AtomicBool, Release, const_fn};

/// Whoever finds it set also sees all that the setter did before.
#[derive(Debug, Default)]
pub struct Latch(AtomicBool);

impl Latch {
    const_fn! {
        /// One that is not set, for a static.
        pub fn unset() -> Self {
            Self(AtomicBool::new(false))
        }
    }

    /// It neither waits nor allocates, so it may run in a callback of the driver's.
    #[inline]
    pub fn set(&self) {
        // Release pairs with `is_set`.
        self.0.store(true, Release);
    }

    /// Whether it has been set.
    #[inline]
    pub fn is_set(&self) -> bool {
        // Acquire pairs with `set`.
        self.0.load(Acquire)
    }
}
