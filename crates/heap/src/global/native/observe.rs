//! Lets the profiler see every call, by closing the fast paths while it looks.

use super::HEAP;
use crate::global::Observer;
use crate::global::observer_slot::ObserverSlot;

static OBSERVER: ObserverSlot<Observer> = ObserverSlot::empty();

#[inline]
pub fn current() -> Option<&'static Observer> {
    OBSERVER.get()
}

pub fn observe(observer: Option<&'static Observer>) {
    OBSERVER.set(observer);
    follow(|open| HEAP.set_observed(!open));
}

/// See [`ObserverSlot::follow`].
pub fn follow(set_open: impl Fn(bool)) {
    OBSERVER.follow(set_open);
}
