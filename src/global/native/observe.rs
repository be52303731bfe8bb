//! Lets the profiler see every call, by closing the fast paths while it looks.

use core::ptr;

use super::HEAP;
use crate::global::Observer;
use crate::sync::{Acquire, AtomicPtr, Relaxed, Release, SeqCst, fence};

static OBSERVER: AtomicPtr<Observer> = AtomicPtr::new(ptr::null_mut());

#[inline]
pub fn current() -> Option<&'static Observer> {
    // SAFETY: it is null or came from a static reference. Acquire pairs with the Release in `observe`.
    unsafe { OBSERVER.load(Acquire).as_ref() }
}

pub fn observe(observer: Option<&'static Observer>) {
    OBSERVER.store(
        observer.map_or(ptr::null_mut(), |observer| {
            ptr::from_ref(observer).cast_mut()
        }),
        Release,
    );
    follow(|open| HEAP.set_caches_open(open));
}

/// Calls `set_open` with whether nobody observes, until that has not changed under it.
pub fn follow(set_open: impl Fn(bool)) {
    let mut applied = None;
    loop {
        // Pairs with itself on other threads. Of a new cache and a new observer, one sees the
        // other; of two threads that set a cache, the one that writes last looks again.
        fence(SeqCst);
        let open = OBSERVER.load(Relaxed).is_null();
        if applied.replace(open) == Some(open) {
            return;
        }
        set_open(open);
    }
}
