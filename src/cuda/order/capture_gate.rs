//! Keeps a capture from beginning on a stream between a call's check and its work.

use std::sync::PoisonError;

use crate::sync::{
    Acquire, AtomicBool, Relaxed, Release, RwLock, RwLockReadGuard, RwLockWriteGuard,
};

/// If a thread holds captures off and finds that none is under way, its work is not captured.
#[derive(Debug, Default)]
pub struct CaptureGate {
    /// Written to begin a capture, and read by a call that must know whether it is captured.
    lock: RwLock<()>,
    capturing: AtomicBool,
}

/// No capture begins on the stream while this lives.
pub type HeldOff<'a> = RwLockReadGuard<'a, ()>;

/// The right to begin a capture. Nothing holds captures off while this lives.
pub struct Admission<'a> {
    gate: &'a CaptureGate,
    _alone: RwLockWriteGuard<'a, ()>,
}

impl CaptureGate {
    /// Waits for a capture that is beginning, though not for its end.
    pub fn hold_off(&self) -> HeldOff<'_> {
        self.lock.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits until nothing holds captures off. Call it before taking the device's lock, which the holders
    /// may be waiting for.
    pub fn admit(&self) -> Admission<'_> {
        Admission { gate: self, _alone: self.lock.write().unwrap_or_else(PoisonError::into_inner) }
    }

    /// Whether calls must ask the driver about a capture. Unless the caller holds captures off, a call
    /// that races with a capture's start counts as before it.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        // Acquire pairs with `end`.
        self.capturing.load(Acquire)
    }

    /// Call it under the device's lock, once the driver's capture is over.
    pub fn end(&self) {
        // Release pairs with `is_capturing`: work that is queued after seeing this follows the capture.
        self.capturing.store(false, Release);
    }
}

impl Admission<'_> {
    /// Call it under the device's lock, and begin the driver's capture before dropping `self`.
    pub fn begin(&self) {
        // The gate's lock shows it to whoever holds captures off next.
        self.gate.capturing.store(true, Relaxed);
    }
}
