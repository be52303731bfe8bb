//! Tells big zeroed blocks that will be written from sparse tables, by what became of earlier ones.
//!
//! The first kind is fastest on warm pages. The second must cost nothing until it is touched. Each page
//! that is found written when such a block is freed lets the heap clear one page for a later block.
//!
//! A block that is cleared so is a *loan*. A loan that is written and freed gives its credit back. Any other block
//! earns new credit, but only while few loans are sparse. Otherwise a program that keeps a table after each dense
//! block would trap that block's pages every time.

use crate::geometry::{scaled, shrunk};
use crate::os::{Os, blank};
use crate::pages::{Claim, Entry, Fill, Memory, Outlook, Page, Run};
use crate::sync::{AtomicU8, AtomicUsize, Relaxed};

/// Pages that are read to judge a block.
const SAMPLES: usize = 16;
/// Loans that are remembered at once, which is over 8 GiB of them. Further ones count as written.
const LOANS: usize = scaled(shrunk(256, 4), 1);

/// Every field only steers, so all are Relaxed.
#[repr(align(64))]
pub struct Zeroing {
    /// In pages.
    credit: AtomicUsize,
    /// The [`Outlook`] that the last block to be judged has left.
    outlook: AtomicU8,
    /// The first page of each live loan that has not been seen written, or zero.
    loans: [AtomicUsize; LOANS],
}
blank!(Zeroing { credit, outlook, loans });

/// Whether under half of the pages that are sampled from `block` hold data.
fn is_sparse(block: Run, mut holds_data: impl FnMut(Page) -> bool) -> bool {
    let stride = block.len() / SAMPLES;
    let stretches = (0..SAMPLES).map(|index| block.start + index * stride);
    2 * stretches.filter(|&start| holds_data(start + start.scatter() % stride)).count() < SAMPLES
}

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

    /// Remembers the loan that starts at `start`.
    pub fn lend(&self, start: Page) {
        self.replace_loan(0, start.0);
    }

    /// Forgets the block at `start`, and says whether it was remembered as a loan.
    pub fn forget(&self, start: Page) -> bool {
        self.replace_loan(start.0, 0)
    }

    fn replace_loan(&self, old: usize, new: usize) -> bool {
        let mut likely = self.loans.iter().filter(|loan| loan.load(Relaxed) == old);
        likely.any(|loan| loan.compare_exchange(old, new, Relaxed, Relaxed).is_ok())
    }

    /// Whether the loans that are sparse have fewer than `pages` together. It forgets those that it finds written.
    fn has_trapped_under(&self, memory: &Memory<impl Os>, pages: usize) -> bool {
        // The blocks are the program's, so only the kernel may read them. If it will not, they count as sparse.
        let (mut probe, mut trapped) = (memory.os().data_probe(), 0);
        self.loans.iter().all(|loan| {
            let start = Page(loan.load(Relaxed));
            if let Entry::Large { pages, watched: true } = memory.map().entry(start) {
                if is_sparse(Run::new(start, pages), |page| probe(page.addr()) == Some(true)) {
                    trapped += pages;
                } else {
                    let _ = loan.compare_exchange(start.0, 0, Relaxed, Relaxed);
                }
            }
            trapped < pages
        })
    }

    /// Looks at a big zeroed block that is being freed. It either earns credit, or is purged.
    ///
    /// This reads its bytes, since a block that the heap itself cleared is resident either way.
    pub fn judge(&self, memory: &Memory<impl Os>, block: &Claim) {
        let (run, was_loan) = (block.run(), self.forget(block.run().start));
        // SAFETY: the pages lie in `block`, which has more of them than there are samples.
        let is_zero = |page: Page| unsafe { memory.os().is_zero(Run::new(page, 1).extent()) };
        let is_dense = !is_sparse(run, |page| !is_zero(page));
        self.outlook.store(if is_dense { Outlook::Dense } else { Outlook::Sparse } as u8, Relaxed);
        // One table of about its own size must not keep a loop cold for good.
        if is_dense && (was_loan || self.has_trapped_under(memory, 2 * run.len())) {
            // Credit for more than the heap holds would be for pages that have gone.
            let earn = |credit: usize| Some(memory.resident().get().min(credit + run.len()));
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
