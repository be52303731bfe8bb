//! What one party has added to each count of a segment, so that another can take it off again.
//!
//! A process that is killed, or that exits without dropping its storages, never lowers a count. Its
//! ledger says by how much to do so.
//!
//! The invariant: an entry is never more than its party's share of the count. A weight goes on the count
//! before it goes in the ledger, and comes out of the ledger before it comes off the count. A party that
//! dies between the two steps leaves a chunk in use until its segment goes, and never frees one early. The one
//! exception is a chunk that its pool has seized, which nobody else holds.

use core::ops::Range;

use super::chunk::{Chunks, Count};
use super::weight::Weight;
use crate::sync::{AtomicU64, Relaxed};

/// A sum of [`Weight`]s. It orders nothing: the counts and the kernel's locks do.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Entry(AtomicU64);

/// One party's entry for each chunk.
#[derive(Clone, Copy)]
pub struct Ledger<'a>(pub &'a [Entry]);

impl Ledger<'_> {
    /// Enters a weight that is on the counts of `range` already.
    pub fn enter(self, range: Range<usize>, weight: Weight) {
        self.0[range].iter().for_each(|entry| _ = entry.0.fetch_add(weight.0, Relaxed));
    }

    /// Strikes a weight out, and returns it for the caller to take off the count. It returns `None` if
    /// the entry has been settled, which took the weight off.
    #[must_use]
    pub fn strike(self, chunk: usize, weight: Weight) -> Option<Weight> {
        let subtract = |sum: u64| (sum != 0).then(|| sum.wrapping_sub(weight.0));
        self.0[chunk].0.fetch_update(Relaxed, Relaxed, subtract).ok().map(|_| weight)
    }

    /// For the pool: gives up a chunk that nobody else holds, and says whether it did. The caller then
    /// frees its pages.
    #[must_use]
    pub fn withdraw(self, chunk: usize, counts: &[Count]) -> bool {
        let is_seized = counts[chunk].seize();
        if is_seized {
            let _ = self.strike(chunk, Weight::HOLDER);
        }
        is_seized
    }

    /// The party's share of a count, if it has one.
    pub fn share(self, chunk: usize) -> Option<Weight> {
        Some(Weight(self.0[chunk].0.load(Relaxed))).filter(|share| share.0 != 0)
    }

    /// Whether a chunk has just one holder besides this party.
    pub fn is_beside_one(self, chunk: usize, counts: &[Count]) -> bool {
        // In this order, since the party strikes a reference out before it takes it off.
        let count = counts[chunk].load();
        count.0.wrapping_sub(self.share(chunk).unwrap_or_default().0) == Weight::HOLDER.0
    }

    /// Whether the party has no reference at all.
    pub fn is_empty(self) -> bool {
        (0..self.0.len()).all(|chunk| self.share(chunk).is_none())
    }

    /// Takes all of the party's references off the counts.
    pub fn settle(self, chunks: Chunks<'_>) {
        // Most entries are zero, and are only read.
        let take = |chunk| self.share(chunk).map(|_| Weight(self.0[chunk].0.swap(0, Relaxed)));
        chunks.release(0..self.0.len(), |chunk| take(chunk).filter(|share| share.0 != 0));
    }

    /// Gives this party each reference that `other` has, and leaves them to `other` too.
    pub fn copy(self, other: Ledger<'_>, chunks: Chunks<'_>) {
        for (chunk, count) in chunks.counts.iter().enumerate() {
            if let Some(share) = other.share(chunk).filter(|&share| count.retain(share)) {
                self.enter(chunk..chunk + 1, share);
            }
        }
    }
}
