//! Lets one thread at a time start or stop the sampler. None waits for another.

use crate::sync::{Acquire, AtomicU8, Relaxed, Release, const_fn};

const OFF: u8 = 0;
const CHANGING: u8 = 1;
const ON: u8 = 2;

/// Each start or stop sees all that the last one did.
pub struct Switch(AtomicU8);

impl Switch {
    const_fn! {
        /// One that is off.
        pub fn off() -> Self {
            Self(AtomicU8::new(OFF))
        }
    }

    /// Runs `start` if the switch is off, as it stays if that fails.
    pub fn turn_on<E>(&self, start: impl FnOnce() -> Result<(), E>) -> Option<Result<(), E>> {
        let started = self.claim(OFF).then(start)?;
        self.settle(if started.is_ok() { ON } else { OFF });
        Some(started)
    }

    /// Runs `stop` if the switch is on. A call that races with a start counts as before it.
    pub fn turn_off(&self, stop: impl FnOnce()) {
        if self.claim(ON) {
            stop();
            self.settle(OFF);
        }
    }

    /// For the child of a fork, which lacks any thread that was starting or stopping the sampler.
    /// `is_on` says how far that thread had got.
    pub fn after_fork(&self, is_on: bool) {
        if self.0.load(Relaxed) == CHANGING {
            self.0.store(if is_on { ON } else { OFF }, Relaxed);
        }
    }

    fn claim(&self, from: u8) -> bool {
        // Acquire pairs with `settle`.
        self.0.compare_exchange(from, CHANGING, Acquire, Relaxed).is_ok()
    }

    fn settle(&self, to: u8) {
        // Release pairs with `claim`.
        self.0.store(to, Release);
    }
}
