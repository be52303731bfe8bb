//! Tells big zeroed blocks that will be written from sparse tables, by what became of earlier ones.
//!
//! The first kind is fastest on warm pages. The second must cost nothing until it is touched. Each page
//! that is found written when such a block is freed lets the heap clear one page for a later block.

use crate::geometry::PAGE;
use crate::os::{Extent, Os, blank};
use crate::pages::{Claim, Memory};
use crate::sync::{AtomicUsize, Relaxed};

/// Pages that are read to judge a block.
const SAMPLES: usize = 16;

#[repr(align(64))]
pub struct Zeroing {
    /// In pages. It only steers, so it is Relaxed.
    credit: AtomicUsize,
}
blank!(Zeroing { credit });

impl Zeroing {
    /// Whether a big zeroed block of `pages` may have warm ones, which spends the credit for it.
    pub fn expects_writes(&self, pages: usize) -> bool {
        let spend =
            |credit: usize| (credit >= pages - pages / 8).then(|| credit.saturating_sub(pages));
        self.credit.fetch_update(Relaxed, Relaxed, spend).is_ok()
    }

    /// Looks at a big zeroed block that is being freed, and purges it if it was hardly written.
    ///
    /// This reads its bytes, since a block that the heap itself cleared is resident either way.
    pub fn judge(&self, memory: &Memory<impl Os>, block: &Claim) {
        let (run, stride) = (block.run(), block.run().len() / SAMPLES);
        let stretches = (0..SAMPLES).map(|index| run.start + index * stride);
        let samples = stretches
            .map(|start| Extent { addr: (start + start.scatter() % stride).addr(), len: PAGE });
        // SAFETY: the pages lie in `block`, which has more of them than there are samples.
        let written = samples.filter(|&page| !unsafe { memory.os().is_zero(page) }).count();
        if 2 * written < SAMPLES {
            memory.purge(block);
        } else {
            // Credit for more than the heap holds would be for pages that have gone.
            let earn = |credit: usize| Some(memory.resident().get().min(credit + run.len()));
            let _ = self.credit.fetch_update(Relaxed, Relaxed, earn);
        }
    }

    /// Lets the credit expire with the memory that earned it.
    pub fn expire(&self, resident: usize) {
        self.credit.fetch_min(resident, Relaxed);
    }
}
