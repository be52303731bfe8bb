//! The count of references to one chunk of a pool's segment.
//!
//! It only lets memory go early. A process that is killed, and a message that is lost, leave it too
//! high, and the chunk then goes with its segment, whose holders the kernel counts.

use super::weight::Weight;
use crate::sync::{AcqRel, AtomicU64, Relaxed};

/// A sum of [`Weight`]s, as it lies in a segment. Every value is valid, since a peer can write any.
///
/// It is zero before the chunk's first use and after its last, and a chunk is never used again.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Count(AtomicU64);

impl Count {
    /// Adds a holder to a chunk that is unused so far, or that the caller holds.
    pub fn start(&self) {
        self.0.fetch_add(Weight::HOLDER.0, Relaxed);
    }

    /// Adds a reference, unless there is none left.
    #[must_use]
    pub fn retain(&self, weight: Weight) -> bool {
        let add = |sum: u64| (sum != 0).then(|| sum.wrapping_add(weight.0));
        self.0.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    /// Takes off a reference, and says whether it was the last.
    #[must_use]
    pub fn release(&self, weight: Weight) -> bool {
        // Pairs with itself, so that every use of the chunk is over before its pages are freed.
        self.0.fetch_sub(weight.0, AcqRel) == weight.0
    }
}
