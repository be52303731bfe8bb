//! A mutex for short critical sections, which a forked child never finds locked.
//!
//! Every mutex borrows one of a fixed set of locks, and `fork` takes them all first. Unrelated
//! mutexes may share a lock, so a critical section takes no second mutex and runs no code of the
//! user's: no allocator, hook, or drop of a storage.

use std::time::Duration;

use crate::sync::{Acquire, AtomicBool, Relaxed, Release, UnsafeCell, const_fn};

/// Enough that sixteen threads seldom meet, and few enough that `fork` takes them in a microsecond.
pub const LOCKS: usize = if cfg!(tensalloc_loom) { 1 } else { 256 };

/// A critical section ends within this many spins unless its thread was preempted.
const SPINS: u32 = 64;
/// After this many yields the waiter sleeps, in case the holder has a lower priority.
const YIELDS: u32 = 16;
const NAP: Duration = Duration::from_micros(50);

/// Alone on a pair of cache lines, which x86 fetches together.
#[repr(align(128))]
struct Lock(AtomicBool);

impl Lock {
    #[inline]
    fn acquire(&self) {
        // Acquire pairs with `release`.
        while self
            .0
            .compare_exchange(false, true, Acquire, Relaxed)
            .is_err()
        {
            self.wait();
        }
    }

    #[cold]
    fn wait(&self) {
        let mut rounds = 0;
        while self.0.load(Relaxed) {
            if rounds < SPINS || cfg!(tensalloc_loom) {
                crate::sync::spin_loop();
            } else if rounds < SPINS + YIELDS {
                std::thread::yield_now();
            } else {
                std::thread::sleep(NAP);
            }
            rounds = rounds.saturating_add(1);
        }
    }

    #[inline]
    fn release(&self) {
        // Release pairs with `acquire`.
        self.0.store(false, Release);
    }
}

crate::sync::shared_static! {
    static ALL: [Lock; LOCKS] = crate::sync::array![Lock(AtomicBool::new(false)); LOCKS];
}

/// Its address picks its lock, so mutexes on neighbouring cache lines have different ones.
pub struct Mutex<T> {
    value: UnsafeCell<T>,
}

// SAFETY: `with` lends the value to one thread at a time.
unsafe impl<T: Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    const_fn! {
        pub fn new(value: T) -> Self {
            Self {
                value: UnsafeCell::new(value),
            }
        }
    }

    #[inline]
    pub fn with<R>(&self, section: impl FnOnce(&mut T) -> R) -> R {
        struct Held<'a>(&'a Lock);

        impl Drop for Held<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.release();
            }
        }

        #[cfg(all(unix, not(tensalloc_loom)))]
        fork::watch();
        let lock = &ALL[core::ptr::from_ref(self).addr() / size_of::<Lock>() % LOCKS];
        lock.acquire();
        let _held = Held(lock);
        // SAFETY: the lock is held.
        self.value.with_mut(|value| section(unsafe { &mut *value }))
    }
}

#[cfg(all(unix, not(tensalloc_loom)))]
mod fork {
    use core::cell::Cell;

    use super::{ALL, Lock};
    use crate::sync::{AtomicBool, Relaxed};

    static WATCHING: AtomicBool = AtomicBool::new(false);

    thread_local! {
        /// Threads that race in `watch` each add the handlers, so they may run several times a fork.
        static DEPTH: Cell<usize> = const { Cell::new(0) };
    }

    /// Adds the fork handlers before the first lock is taken. A `Once` would itself hang a child
    /// that was forked while it ran.
    #[inline]
    pub fn watch() {
        if !WATCHING.load(Relaxed) {
            // SAFETY: the handlers live as long as this library, and libc forgets them with it.
            let status = unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
            WATCHING.store(status == 0, Relaxed);
        }
    }

    extern "C" fn before() {
        if DEPTH.replace(DEPTH.get() + 1) == 0 {
            ALL.iter().for_each(Lock::acquire);
        }
    }

    extern "C" fn after() {
        if DEPTH.replace(DEPTH.get().saturating_sub(1)) == 1 {
            ALL.iter().for_each(Lock::release);
        }
    }
}
