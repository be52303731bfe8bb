//! Holds the heap's observer, and keeps every cache's fast paths closed while there is one.

use core::ptr;

use crate::sync::{Acquire, AtomicPtr, Relaxed, Release, SeqCst, const_fn, fence};

/// An observer, or none.
pub struct ObserverSlot<T>(AtomicPtr<T>);

impl<T: Sync + 'static> ObserverSlot<T> {
    const_fn! {
        /// A slot with no observer.
        pub fn empty() -> Self {
            Self(AtomicPtr::new(ptr::null_mut()))
        }
    }

    /// The observer.
    #[inline]
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: it is null or came from a static reference. Acquire pairs with `set`.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Changes the observer. The caller must then [`follow`](Self::follow) with every cache.
    pub fn set(&self, observer: Option<&'static T>) {
        let observer = observer.map_or(ptr::null(), ptr::from_ref);
        self.0.store(observer.cast_mut(), Release);
    }

    /// Calls `set_open` with whether nobody observes, until that has not changed under it.
    pub fn follow(&self, set_open: impl Fn(bool)) {
        let mut applied = None;
        loop {
            // Pairs with itself on other threads. Of a new cache and a new observer, one sees the
            // other; of two threads that set a cache, the one that writes last looks again.
            fence(SeqCst);
            let open = self.0.load(Relaxed).is_null();
            if applied.replace(open) == Some(open) {
                return;
            }
            set_open(open);
        }
    }
}
