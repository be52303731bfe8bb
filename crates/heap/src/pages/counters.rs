//! The page heap's counters, in pages.
//!
//! Only pages that turn warm or cold change them, which takes a fault or a system call anyway.
//! Nothing is published through these numbers, so all are Relaxed.

use crate::os::blank;
use crate::policy::footprint::Footprint;
use crate::policy::tuning::GROWTH_EPOCH;
use crate::sync::{AtomicUsize, Relaxed};

/// The program's cap on warm pages. Every large free reads it, so it has a cache line to itself.
#[repr(align(64))]
pub struct Limit {
    /// The complement, so that blank means none.
    not_pages: AtomicUsize,
}
blank!(Limit { not_pages });

impl Limit {
    /// `usize::MAX` if there is none.
    #[inline]
    pub fn get(&self) -> usize {
        !self.not_pages.load(Relaxed)
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.get() != usize::MAX
    }

    pub fn set(&self, pages: usize) {
        self.not_pages.store(!pages, Relaxed);
    }
}

/// The warm pages, free or not.
#[repr(align(64))]
pub struct Resident {
    pages: AtomicUsize,
    peak: AtomicUsize,
    peak_used: AtomicUsize,
}
blank!(Resident { pages, peak, peak_used });

impl Resident {
    pub fn get(&self) -> usize {
        self.pages.load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.peak.load(Relaxed).max(self.get())
    }

    pub fn reset_peak(&self) {
        self.peak.store(self.get(), Relaxed);
    }

    pub fn footprint(&self, limit: usize) -> Footprint {
        let (peak, peak_used) = (self.peak.load(Relaxed), self.peak_used.load(Relaxed));
        Footprint { resident: self.get(), peak, peak_used, limit }
    }

    /// Counts `pages` more, or says by how many that would pass `limit`.
    pub fn charge(&self, pages: usize, limit: usize) -> Result<(), usize> {
        let before = if limit == usize::MAX {
            self.pages.fetch_add(pages, Relaxed)
        } else {
            let within = |now| Some(now + pages).filter(|&after| after <= limit);
            self.pages.fetch_update(Relaxed, Relaxed, within).map_err(|now| now + pages - limit)?
        };
        if before + pages > self.peak.load(Relaxed) {
            self.peak.fetch_max(before + pages, Relaxed);
        }
        Ok(())
    }

    /// Corrects the count, whatever the limit, for pages that turned warm and pages that turned cold.
    pub fn settle(&self, warmed: usize, cooled: usize) {
        if warmed != cooled {
            let change = warmed.wrapping_sub(cooled);
            let now = self.pages.fetch_add(change, Relaxed).wrapping_add(change);
            if now < self.peak_used.load(Relaxed) {
                self.peak_used.fetch_min(now, Relaxed);
            }
        }
    }

    /// Records that `pages` are in use, or about to be.
    pub fn note_use(&self, pages: usize) {
        if pages > self.peak_used.load(Relaxed) {
            self.peak_used.fetch_max(pages, Relaxed);
        }
    }
}

/// A clock that runs only while the heap is short of warm pages.
#[repr(align(64))]
pub struct GrowthClock {
    /// The pages that this process has been short of.
    pages: AtomicUsize,
    epoch_start: AtomicUsize,
}
blank!(GrowthClock { pages, epoch_start });

impl GrowthClock {
    pub fn get(&self) -> usize {
        self.pages.load(Relaxed)
    }

    pub fn advance(&self, pages: usize) {
        self.pages.fetch_add(pages, Relaxed);
    }

    pub fn restart(&self) {
        self.pages.store(0, Relaxed);
        self.epoch_start.store(0, Relaxed);
    }

    /// Whether `pages` more begin a new epoch, in a heap of `resident` pages. Of the threads that find
    /// so at once, one is told so, and any whose own request is an epoch's worth.
    pub fn begins_epoch(&self, pages: usize, resident: usize) -> bool {
        let (now, length) = (self.get(), GROWTH_EPOCH.of(resident));
        let restart = |start| (now.saturating_sub(start) + pages >= length).then_some(now);
        self.epoch_start.fetch_update(Relaxed, Relaxed, restart).is_ok()
    }
}

/// How often something has happened, and to how many pages.
pub struct Events {
    count: AtomicUsize,
    pages: AtomicUsize,
}
blank!(Events { count, pages });

impl Events {
    pub fn note(&self, pages: usize) {
        // Loom would only multiply its executions by the orders of these.
        if !cfg!(tensalloc_loom) {
            self.count.fetch_add(1, Relaxed);
            self.pages.fetch_add(pages, Relaxed);
        }
    }

    /// The times, and the pages.
    pub fn get(&self) -> (usize, usize) {
        (self.count.load(Relaxed), self.pages.load(Relaxed))
    }
}
