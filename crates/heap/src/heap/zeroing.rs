//! Tells big zeroed blocks that will be written from sparse tables, by what became of earlier ones.
//!
//! The first kind is fastest on warm pages. The second must cost nothing until it is touched. Each page
//! that is found written when such a block is freed lets the heap clear one page for a later block.

use crate::geometry::PAGE;
use crate::os::{Extent, Os, blank};
use crate::pages::{Claim, Fill, Memory, Outlook};
use crate::sync::{AtomicU8, AtomicUsize, Relaxed};

/// Pages that are read to judge a block.
const SAMPLES: usize = 16;

#[repr(align(64))]
pub struct Zeroing {
    /// In pages. It only steers, so it is Relaxed.
    credit: AtomicUsize,
    /// The [`Outlook`] that the last block to be judged has left. It only steers too.
    outlook: AtomicU8,
}
blank!(Zeroing { credit, outlook });

impl Zeroing {
    /// How to fill a big zeroed block of `pages`: as `dense` if there is the credit for it, which that spends.
    pub fn choose_fill(&self, pages: usize, dense: Fill) -> Fill {
        let spend =
            |credit: usize| (credit >= pages - pages / 8).then(|| credit.saturating_sub(pages));
        if self.credit.fetch_update(Relaxed, Relaxed, spend).is_ok() {
            return dense;
        }
        let last = self.outlook.load(Relaxed);
        let judged = [Outlook::Sparse, Outlook::Dense].into_iter().find(|&it| it as u8 == last);
        Fill::ColdZeros(judged.unwrap_or(Outlook::Unknown))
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
        let is_sparse = 2 * written < SAMPLES;
        let outlook = if is_sparse { Outlook::Sparse } else { Outlook::Dense };
        self.outlook.store(outlook as u8, Relaxed);
        if is_sparse {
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
