//! Tells big zeroed blocks that will be written from sparse tables, by what became of earlier ones.
//!
//! The first kind is fastest on warm pages. The second must cost nothing until it is touched. Each page
//! that is found written when such a block is freed lets the heap clear one page for a later block. A program
//! that is still growing has freed too few, so a thread's last block, if it is written, also vouches once for as
//! many pages of its next.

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
    /// Whether a big zeroed block of `pages` may have warm ones, which spends the credit for it. If that is
    /// short, it looks at the `last` such block of the thread.
    pub fn expects_writes(
        &self,
        memory: &Memory<impl Os>,
        pages: usize,
        last: impl FnOnce() -> Option<Page>,
    ) -> bool {
        let spend = |vouched: usize| {
            let cost = pages.saturating_sub(vouched);
            let spend =
                |credit: usize| (credit + pages / 8 >= cost).then(|| credit.saturating_sub(cost));
            self.credit.fetch_update(Relaxed, Relaxed, spend).is_ok()
        };
        spend(0) || last().and_then(|start| written_and_live(memory, start)).is_some_and(spend)
    }

    /// Looks at a big zeroed block that is being freed, and purges it if it was hardly written.
    ///
    /// This reads its bytes, since a block that the heap itself cleared is resident either way.
    pub fn judge(&self, memory: &Memory<impl Os>, block: &Claim) {
        // SAFETY: the page lies in `block`.
        let holds_data = |addr| !unsafe { memory.os().is_zero(Extent { addr, len: PAGE }) };
        if is_written(block.run(), holds_data) {
            // Credit for more than the heap holds would be for pages that have gone.
            let earn = |credit| Some(memory.resident().get().min(credit + block.run().len()));
            let _ = self.credit.fetch_update(Relaxed, Relaxed, earn);
        } else {
            memory.purge(block);
        }
    }

    /// Lets the credit expire with the memory that earned it.
    pub fn expire(&self, resident: usize) {
        self.credit.fetch_min(resident, Relaxed);
    }
}

/// The length of the big zeroed block at `start`, if it is written and has not been freed.
///
/// Another thread may be writing or freeing the block, so the kernel does the reading.
fn written_and_live(memory: &Memory<impl Os>, start: Page) -> Option<usize> {
    let Entry::Large { pages, watched: true } = memory.map().entry(start) else { return None };
    let mut probe = memory.os().data_probe();
    is_written(Run::new(start, pages), |addr| probe(addr) == Some(true)).then_some(pages)
}

/// Whether at least half of the samples of `block`, which has more pages than there are samples, hold data.
fn is_written(block: Run, mut holds_data: impl FnMut(usize) -> bool) -> bool {
    let stride = block.len() / SAMPLES;
    let stretches = (0..SAMPLES).map(|index| block.start + index * stride);
    let samples = stretches.map(|start| (start + start.scatter() % stride).addr());
    2 * samples.filter(|&addr| holds_data(addr)).count() >= SAMPLES
}
