//! What a pool and its regions hold together, and the limit that they share.

use std::sync::{Mutex, MutexGuard, PoisonError};

// Not `crate::sync`: these are counts, and order nothing.
use core::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

#[derive(Debug)]
pub struct Ledger {
    resident: AtomicUsize,
    peak: AtomicUsize,
    limit: AtomicUsize,
    generation: AtomicU64,
    /// Held from the check of the limit until the new memory is counted.
    growing: Mutex<()>,
}

impl Default for Ledger {
    fn default() -> Self {
        let (resident, peak, generation, growing) = Default::default();
        Self { resident, peak, limit: AtomicUsize::new(usize::MAX), generation, growing }
    }
}

impl Ledger {
    pub fn resident(&self) -> usize {
        self.resident.load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes, Relaxed);
    }

    /// Changes whenever memory is mapped or given back.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    /// `None` if `more` bytes would pass the limit, or the device's `total`. Otherwise the caller holds the
    /// result until it has [added](Self::add) them, so that no other pool takes the same room.
    pub fn admit(&self, more: usize, total: usize) -> Option<MutexGuard<'_, ()>> {
        let growing = self.growing.lock().unwrap_or_else(PoisonError::into_inner);
        let fits = more == 0 || self.resident().saturating_add(more) <= self.limit().min(total);
        fits.then_some(growing)
    }

    pub fn add(&self, bytes: usize) {
        self.peak.fetch_max(self.resident.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        self.note_change();
    }

    pub fn remove(&self, bytes: usize) {
        self.resident.fetch_sub(bytes, Relaxed);
        self.note_change();
    }

    pub fn note_change(&self) {
        self.generation.fetch_add(1, Relaxed);
    }
}
