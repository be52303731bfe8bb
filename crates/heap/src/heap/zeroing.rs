//! Tells big zeroed blocks that will be written from sparse tables, by what became of earlier ones.
//!
//! The first kind is fastest on warm pages. The second must cost nothing until it is touched. Each page
//! that is found written when such a block is freed lets the heap clear one page for a later block.
//!
//! A block that is cleared so is a *loan* until it is seen written. Loans that stay sparse are deducted from
//! all later credit, or a program that keeps a table after each dense block would trap its pages each time.

use crate::geometry::scaled;
use crate::os::{Os, blank};
use crate::pages::{Claim, Entry, Fill, Memory, Outlook, Page, Run};
use crate::sync::{AtomicBool, AtomicU8, AtomicUsize, Relaxed};

/// Pages that are read to judge a block.
const SAMPLES: usize = 16;
/// Loans that are watched at once.
const LOANS: usize = scaled(8, 1);

/// Every field only steers, so all are Relaxed.
#[repr(align(64))]
pub struct Zeroing {
    /// In pages.
    credit: AtomicUsize,
    /// Whether credit has been earned since the loans were last looked at.
    has_earned: AtomicBool,
    /// The [`Outlook`] that the last block to be judged has left.
    outlook: AtomicU8,
    /// The first page of each loan, or zero. The block may have been freed since.
    loans: [AtomicUsize; LOANS],
}
blank!(Zeroing { credit, has_earned, outlook, loans });

/// Whether under half of the pages that are sampled from `block` hold data.
fn is_sparse(block: Run, mut holds_data: impl FnMut(Page) -> bool) -> bool {
    let stride = block.len() / SAMPLES;
    let stretches = (0..SAMPLES).map(|index| block.start + index * stride);
    2 * stretches.filter(|&start| holds_data(start + start.scatter() % stride)).count() < SAMPLES
}

impl Zeroing {
    /// How to fill a big zeroed block of `pages`: as `dense` if there is the credit for it, which that spends.
    pub fn choose_fill(&self, memory: &Memory<impl Os>, pages: usize, dense: Fill) -> Fill {
        // Looking any sooner would find a step's new blocks blank, in a program that allocates them all first.
        if self.has_earned.swap(false, Relaxed) {
            let owed = self.audit(memory);
            let _ = self.credit.fetch_update(Relaxed, Relaxed, |it| Some(it.saturating_sub(owed)));
        }
        let spend =
            |credit: usize| (credit >= pages - pages / 8).then(|| credit.saturating_sub(pages));
        if self.credit.fetch_update(Relaxed, Relaxed, spend).is_ok() {
            return dense;
        }
        let last = self.outlook.load(Relaxed);
        let judged = [Outlook::Sparse, Outlook::Dense].into_iter().find(|&it| it as u8 == last);
        Fill::ColdZeros(judged.unwrap_or(Outlook::Unknown))
    }

    /// Watches the block at `start`, which has been cleared on credit, if there is room for another loan.
    pub fn lend(&self, start: Page) {
        self.loans.iter().any(|loan| loan.compare_exchange(0, start.0, Relaxed, Relaxed).is_ok());
    }

    /// Forgets the loans that have been freed or written, and returns the pages of the others. If they leave no
    /// room to watch another, that is more than any credit.
    fn audit(&self, memory: &Memory<impl Os>) -> usize {
        // The blocks are the program's, so only the kernel may read them.
        let mut probe = memory.os().data_probe();
        let (mut owed, mut has_room) = (0, false);
        for loan in &self.loans {
            let start = Page(loan.load(Relaxed));
            if let Entry::Large { pages, watched: true } = memory.map().entry(start)
                && is_sparse(Run::new(start, pages), |page| probe(page.addr()) == Some(true))
            {
                owed += pages;
            } else {
                let _ = loan.compare_exchange(start.0, 0, Relaxed, Relaxed);
                has_room = true;
            }
        }
        if has_room { owed } else { usize::MAX }
    }

    /// Looks at a big zeroed block that is being freed, and purges it if it was hardly written.
    ///
    /// This reads its bytes, since a block that the heap itself cleared is resident either way.
    pub fn judge(&self, memory: &Memory<impl Os>, block: &Claim) {
        // SAFETY: the pages lie in `block`, which has more of them than there are samples.
        let is_zero = |page: Page| unsafe { memory.os().is_zero(Run::new(page, 1).extent()) };
        if is_sparse(block.run(), |page| !is_zero(page)) {
            self.outlook.store(Outlook::Sparse as u8, Relaxed);
            memory.purge(block);
        } else {
            self.outlook.store(Outlook::Dense as u8, Relaxed);
            // Credit for more than the heap holds would be for pages that have gone.
            let earn =
                |credit: usize| Some(memory.resident().get().min(credit + block.run().len()));
            let _ = self.credit.fetch_update(Relaxed, Relaxed, earn);
            self.has_earned.store(true, Relaxed);
        }
    }

    /// Lets the credit expire with the memory that earned it.
    pub fn expire(&self, resident: usize) {
        self.credit.fetch_min(resident, Relaxed);
    }
}
