//! A mutex for short critical sections, which a forked child never finds locked.
//!
//! Every mutex borrows one of a fixed set of locks, and `fork` takes them all first. Unrelated
//! mutexes may share a lock, so a critical section takes no second mutex and runs no code of the
//! user's but the global allocator: no `Allocator` or hook, and no making or dropping of a storage.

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
    fn try_acquire(&self) -> bool {
        // Acquire pairs with `release`.
        let taken = self.0.compare_exchange(false, true, Acquire, Relaxed);
        taken.is_ok()
    }

    /// Says whether this call took the lock: a thread that is forking holds it already.
    #[inline]
    fn acquire(&self) -> bool {
        while !self.try_acquire() {
            #[cfg(all(unix, not(tensalloc_loom)))]
            if fork::is_forking() {
                return false;
            }
            self.wait();
        }
        true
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

        #[cfg(all(debug_assertions, not(tensalloc_loom)))]
        let _only = nesting::Only::enter();
        #[cfg(all(unix, not(tensalloc_loom)))]
        fork::watch();
        let lock = &ALL[core::ptr::from_ref(self).addr() / size_of::<Lock>() % LOCKS];
        let _held = lock.acquire().then(|| Held(lock));
        // SAFETY: the lock is held.
        self.value.with_mut(|value| section(unsafe { &mut *value }))
    }
}

/// Two nested sections hang only where their addresses pick one lock, which no test would meet.
#[cfg(all(debug_assertions, not(tensalloc_loom)))]
mod nesting {
    use core::cell::Cell;

    thread_local! {
        static INSIDE: Cell<bool> = const { Cell::new(false) };
    }

    pub struct Only;

    impl Only {
        pub fn enter() -> Self {
            assert!(!INSIDE.replace(true), "a critical section took a second mutex");
            Self
        }
    }

    impl Drop for Only {
        fn drop(&mut self) {
            INSIDE.set(false);
        }
    }

    #[test]
    #[should_panic = "second mutex"]
    fn a_second_mutex_is_refused() {
        let [outer, inner] = [(); 2].map(super::Mutex::new);
        outer.with(|()| inner.with(|()| ()));
    }
}

/// The handlers are added twice, and whichever runs first in a fork takes the locks.
///
/// At load, because a fork that has begun ignores handlers that are added later. And at the first
/// lock, so as to run before the global allocator's: a critical section may be waiting for that.
#[cfg(all(unix, not(tensalloc_loom)))]
mod fork {
    use core::cell::Cell;

    use super::{ALL, Lock};
    use crate::sync::{AtomicBool, Relaxed};

    /// Whether any mutex has been used. Until then, a fork leaves the locks' pages untouched.
    static IN_USE: AtomicBool = AtomicBool::new(false);
    /// Held across each fork, and to set `IN_USE`.
    static GATE: Lock = Lock(AtomicBool::new(false));

    thread_local! {
        /// How many of this thread's `before`s await their `after`.
        static DEPTH: Cell<usize> = const { Cell::new(0) };
    }

    crate::on_load::on_load!(add_handlers);

    /// It fails only for want of memory, and then the other pair serves.
    fn add_handlers() {
        // SAFETY: the handlers live as long as this library, and libc forgets them with it.
        unsafe { libc::pthread_atfork(Some(before), Some(after), Some(after)) };
    }

    /// Call before taking a lock. A `Once` would itself hang a child that was forked while it ran.
    #[inline]
    pub fn watch() {
        if !IN_USE.load(Relaxed) && !is_forking() {
            add_handlers();
            GATE.acquire();
            IN_USE.store(true, Relaxed);
            GATE.release();
        }
    }

    /// Whether this is someone else's fork handler, running while we keep all other threads out.
    pub fn is_forking() -> bool {
        DEPTH.get() > 0
    }

    extern "C" fn before() {
        if !is_forking() {
            GATE.acquire();
            if IN_USE.load(Relaxed) {
                ALL.iter().for_each(|lock| _ = lock.acquire());
            }
        }
        DEPTH.set(DEPTH.get() + 1);
    }

    extern "C" fn after() {
        if DEPTH.replace(DEPTH.get().saturating_sub(1)) == 1 {
            if IN_USE.load(Relaxed) {
                ALL.iter().for_each(Lock::release);
            }
            GATE.release();
        }
    }
}
