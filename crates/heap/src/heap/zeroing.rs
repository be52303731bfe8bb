//! Tells big zeroed blocks that will be written from sparse tables, by what became of earlier ones.
//!
//! The first kind is fastest on warm pages. The second must cost nothing until it is touched. Each page
//! that is found written when such a block is freed lets the heap clear one page for a later block. A program
//! that is still growing has freed too few, so a thread that is short of credit looks at its last block too.

use crate::geometry::PAGE;
use crate::os::{Extent, Os, blank};
use crate::pages::{Claim, Entry, Memory, Page, Run};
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
        // SAFETY: the page lies in `block`.
        let holds_data = |addr| !unsafe { memory.os().is_zero(Extent { addr, len: PAGE }) };
        if !self.earn(memory, block.run(), holds_data) {
            memory.purge(block);
        }
    }

    /// Looks at the big zeroed block at `start`, unless it has been freed, and says whether it is written.
    ///
    /// Another thread may be writing or freeing the block, so the kernel does the reading.
    pub fn judge_live(&self, memory: &Memory<impl Os>, start: Page) -> bool {
        let Entry::Large { pages, watched: true } = memory.map().entry(start) else { return false };
        let mut probe = memory.os().data_probe();
        self.earn(memory, Run::new(start, pages), |addr| probe(addr) == Some(true))
    }

    /// Earns the credit for `block` if at least half of its samples hold data, and says whether they do.
    fn earn(
        &self,
        memory: &Memory<impl Os>,
        block: Run,
        mut holds_data: impl FnMut(usize) -> bool,
    ) -> bool {
        let stride = block.len() / SAMPLES;
        let stretches = (0..SAMPLES).map(|index| block.start + index * stride);
        let samples = stretches.map(|start| (start + start.scatter() % stride).addr());
        let is_written = 2 * samples.filter(|&addr| holds_data(addr)).count() >= SAMPLES;
        if is_written {
            // Credit for more than the heap holds would be for pages that have gone.
            let earn = |credit: usize| Some(memory.resident().get().min(credit + block.len()));
            let _ = self.credit.fetch_update(Relaxed, Relaxed, earn);
        }
        is_written
    }

    /// Lets the credit expire with the memory that earned it.
    pub fn expire(&self, resident: usize) {
        self.credit.fetch_min(resident, Relaxed);
    }
}
