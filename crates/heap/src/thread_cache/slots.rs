//! Places that only a cache's owner fills, and that any thread may empty.

use crate::os::blank;
use crate::pages::{Claim, Page, Run};
use crate::sync::{Acquire, AtomicU64, AtomicUsize, Relaxed, Release};

/// Bits 0..24: a run's length, or zero if the slot is empty. Bits 24..64: its first page.
pub struct RunSlot {
    bits: AtomicU64,
}
blank!(RunSlot { bits });

impl RunSlot {
    const LEN_BITS: u32 = 24;

    #[inline]
    fn unpack(bits: u64) -> Option<Run> {
        let len = bits as usize & ((1 << Self::LEN_BITS) - 1);
        (len != 0).then(|| Run::new(Page((bits >> Self::LEN_BITS) as usize), len))
    }

    #[inline]
    pub fn peek(&self) -> Option<Run> {
        Self::unpack(self.bits.load(Relaxed))
    }

    /// Fills a slot that its owner knows to be empty.
    #[inline]
    pub fn put(&self, claim: Claim) {
        let run = claim.into_run();
        // Release pairs with the Acquire in `take`.
        self.bits.store((run.start.0 << Self::LEN_BITS | run.len()) as u64, Release);
    }

    #[inline]
    pub fn take(&self) -> Option<Claim> {
        // SAFETY: a claim was put here, and one swap gets it.
        Self::unpack(self.bits.swap(0, Acquire)).map(|run| unsafe { Claim::assume(run) })
    }
}

/// A count that the owner changes without a locked instruction, and that others may lower.
pub struct Counter {
    by_owner: AtomicUsize,
    drained: AtomicUsize,
}
blank!(Counter { by_owner, drained });

impl Counter {
    #[inline]
    pub fn change(&self, added: usize, removed: usize) {
        self.by_owner
            .store(self.by_owner.load(Relaxed).wrapping_add(added).wrapping_sub(removed), Relaxed);
    }

    pub fn note_drained(&self, count: usize) {
        self.drained.fetch_add(count, Relaxed);
    }

    #[inline]
    pub fn get(&self) -> usize {
        // A drain can be counted just before the addition that it undoes.
        self.by_owner.load(Relaxed).wrapping_sub(self.drained.load(Relaxed)).cast_signed().max(0)
            as usize
    }
}
