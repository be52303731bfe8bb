//! The device's lock.
//!
//! It guards a GPU's timelines and free memory. It is taken to split, merge or map memory, for a block
//! with several streams, and by `stats`. Events are recorded under it, which is why a host callback
//! must not take it. Memory is mapped under it too: `cuda.h` allows the mapping calls to wait for the
//! device, but an H100's did not.

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// The pauses before a thread tries the lock again: a microsecond or two, which is less than launching a
/// kernel takes. Each round doubles it.
const BACKOFF_SPINS: usize = 64;

/// After this many rounds the holder is in the driver, or preempted, and the waiter sleeps.
const BACKOFF_ROUNDS: u32 = 5;

/// A mutex on cache lines of its own, whose waiters keep away for a while before they sleep.
///
/// A critical section takes about as long as moving one cache line between cores, and touches a
/// dozen. A waiter that comes back at once makes each thread fetch them all for every block; one that
/// keeps away lets the holder take several blocks while they are warm.
#[derive(Debug)]
#[repr(align(128))]
pub struct Lock<T>(Mutex<T>);

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    /// A panic of an earlier holder is ignored: frees must go on while it unwinds.
    #[inline]
    fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[cold]
    fn wait(&self) -> MutexGuard<'_, T> {
        for round in 0..BACKOFF_ROUNDS {
            (0..BACKOFF_SPINS << round).for_each(|_| core::hint::spin_loop());
            if let Some(guard) = self.try_lock() {
                return guard;
            }
        }
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[test]
fn a_lock_whose_holder_panicked_is_taken_again() {
    let lock = Lock::new(1);
    let holder = std::panic::catch_unwind(|| {
        *lock.lock() += 1;
        let _held = lock.lock();
        panic!("with the lock held");
    });
    assert!(holder.is_err());
    assert_eq!(*lock.lock(), 2);
}
