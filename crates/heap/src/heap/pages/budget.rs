//! The count of warm pages, and the limit on it.
//!
//! Only pages that turn warm or cold change the count, which takes a fault or a system call anyway.
//! Nothing is published through these numbers, so all are Relaxed.

use crate::heap::tuning::{Allowance, LEAP, REVIEW_STEP};
use crate::os::blank;
use crate::sync::{AtomicU32, AtomicUsize, Relaxed};

/// In pages.
#[repr(align(64))]
pub struct Budget {
    /// The complement of the limit, so that blank means none.
    not_limit: AtomicUsize,
    /// Reviews so far: a clock that runs only while the heap is short of warm pages.
    reviews: AtomicU32,
    counts: Counts,
}
blank!(Budget { not_limit, reviews, counts });

/// On a line of their own, away from what every call reads.
#[repr(align(64))]
struct Counts {
    /// Warm pages, free or not.
    resident: AtomicUsize,
    peak: AtomicUsize,
    /// The most that reviews have found in use, since pages last went back to the kernel.
    peak_used: AtomicUsize,
    /// Pages ever charged, and how many that was at the last review.
    charged: AtomicUsize,
    reviewed: AtomicUsize,
}
blank!(Counts { resident, peak, peak_used, charged, reviewed });

/// One charge, as a range of all the pages ever charged.
#[derive(Clone, Copy, Default)]
pub struct Charge {
    before: usize,
    after: usize,
}

impl Charge {
    /// Whether it passes a multiple of `step`, as one charge in each `step` pages does.
    pub fn passes(self, step: usize) -> bool {
        self.after / step > self.before / step
    }
}

impl Budget {
    #[inline]
    pub fn limit(&self) -> usize {
        !self.not_limit.load(Relaxed)
    }

    #[inline]
    pub fn is_limited(&self) -> bool {
        self.limit() != usize::MAX
    }

    pub fn set_limit(&self, pages: usize) {
        self.not_limit.store(!pages, Relaxed);
    }

    pub fn resident(&self) -> usize {
        self.counts.resident.load(Relaxed)
    }

    pub fn peak(&self) -> usize {
        self.counts.peak.load(Relaxed)
    }

    #[inline]
    pub fn is_exceeded(&self) -> bool {
        self.is_limited() && self.resident() > self.limit()
    }

    /// Counts `pages` more as warm, or says by how many that would pass the limit.
    pub fn charge(&self, pages: usize) -> Result<Charge, usize> {
        let (counts, limit) = (&self.counts, self.limit());
        let within =
            |resident| Some(resident + pages).filter(|&after| after <= limit || pages == 0);
        let resident = if limit != usize::MAX {
            let before = counts.resident.fetch_update(Relaxed, Relaxed, within);
            before.map_err(|now| now + pages - limit)?
        } else {
            counts.resident.fetch_add(pages, Relaxed)
        };
        if resident + pages > self.peak() {
            counts.peak.fetch_max(resident + pages, Relaxed);
        }
        let before = counts.charged.fetch_add(pages, Relaxed);
        Ok(Charge { before, after: before + pages })
    }

    /// Corrects the count, whatever the limit, for pages that turned warm and pages that turned cold.
    pub fn settle(&self, warmed: usize, cooled: usize) {
        if warmed == cooled {
            return;
        }
        let change = warmed.wrapping_sub(cooled);
        let resident = self.counts.resident.fetch_add(change, Relaxed).wrapping_add(change);
        self.counts.peak_used.fetch_min(resident, Relaxed);
    }

    /// By how much `pages` more would outgrow the most ever used plus `slack`, or the limit.
    pub fn excess(&self, pages: usize, slack: Allowance) -> usize {
        let used = self.counts.peak_used.load(Relaxed);
        (self.resident() + pages).saturating_sub((used + slack.of(used)).min(self.limit()))
    }

    /// By how much a reviewed request for `pages`, `cold` of them cold, lifts the peak, if that is a
    /// [`LEAP`].
    pub fn leap(&self, pages: usize, cold: usize) -> Option<usize> {
        let peak = self.peak();
        let lift = self.counts.peak_used.load(Relaxed).saturating_sub(peak).min(cold);
        (pages >= peak && lift >= LEAP.of(peak)).then_some(lift)
    }

    /// Whether the heap, with `pages` more, has grown enough for the caller to review it. Of the
    /// threads that find so at once, one does, and any whose own request is that much.
    pub fn take_review(&self, pages: usize) -> bool {
        let (charged, step) = (self.counts.charged.load(Relaxed), REVIEW_STEP.of(self.resident()));
        let take = |reviewed| (charged.saturating_sub(reviewed) + pages >= step).then_some(charged);
        pages >= step || self.counts.reviewed.fetch_update(Relaxed, Relaxed, take).is_ok()
    }

    /// Records a review that found `idle` warm pages free, with `pages` about to be taken.
    pub fn note_review(&self, idle: usize, pages: usize) {
        self.counts.peak_used.fetch_max(self.resident().saturating_sub(idle) + pages, Relaxed);
        self.counts.reviewed.store(self.counts.charged.load(Relaxed), Relaxed);
        self.reviews.fetch_add(1, Relaxed);
    }

    #[inline]
    pub fn reviews(&self) -> u32 {
        self.reviews.load(Relaxed)
    }
}
