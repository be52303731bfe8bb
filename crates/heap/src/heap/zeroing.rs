//! Tells big zeroed blocks that will be written from sparse tables, by what became of earlier ones.
//!
//! The first kind is fastest on warm pages. The second must cost nothing until it is touched. Each page
//! that is found written when such a block is freed lets the heap clear one page for a later block.
//!
//! A block that is cleared so is a *loan*. One that is written and freed gives back the credit that it took. New
//! credit is earned only while few loans are sparse. Otherwise a program that keeps a table after each dense block
//! would trap that block's pages every time.

use crate::geometry::{scaled, shrunk};
use crate::os::{Os, blank};
use crate::pages::{Claim, Entry, Fill, Memory, Outlook, Page, Run};
use crate::sync::{AtomicU8, AtomicU64, AtomicUsize, Relaxed};

/// Pages that are read to judge a block.
const SAMPLES: usize = 16;
/// Loans that are remembered at once, which is over 8 GiB of them. Further ones count as written, and displace
/// those that are.
const LOANS: usize = scaled(shrunk(256, 4), 1);

/// Every field only steers, so all are Relaxed.
#[repr(align(64))]
pub struct Zeroing {
    /// In pages.
    credit: AtomicUsize,
    /// The [`Outlook`] that the last block to be judged has left.
    outlook: AtomicU8,
    /// Each live [`Loan`], or zero.
    loans: [AtomicU64; LOANS],
}
blank!(Zeroing { credit, outlook, loans });

/// A block's first page, the pages of credit that it took, and whether it has been seen written.
#[derive(Clone, Copy)]
struct Loan(u64);

impl Loan {
    const MOST_CREDIT: usize = (1 << 24) - 1;
    const WRITTEN: u64 = 1 << 24;
    const START_SHIFT: u32 = 25;

    fn new(start: Page, credit: usize) -> Self {
        Self((start.0 << Self::START_SHIFT | credit.min(Self::MOST_CREDIT)) as u64)
    }

    fn start(self) -> Page {
        Page(self.0 as usize >> Self::START_SHIFT)
    }

    fn credit(self) -> usize {
        self.0 as usize & Self::MOST_CREDIT
    }

    fn is_written(self) -> bool {
        self.0 & Self::WRITTEN != 0
    }
}

/// Whether under half of the pages that are sampled from `block` hold data.
fn is_sparse(block: Run, mut holds_data: impl FnMut(Page) -> bool) -> bool {
    let stride = block.len() / SAMPLES;
    let stretches = (0..SAMPLES).map(|index| block.start + index * stride);
    2 * stretches.filter(|&start| holds_data(start + start.scatter() % stride)).count() < SAMPLES
}

impl Zeroing {
    /// How to fill a big zeroed block of `pages`, and the credit that this has spent. It is as `dense` if there
    /// was credit for nearly all of it.
    pub fn choose_fill(&self, pages: usize, dense: Fill) -> (Fill, usize) {
        let spend =
            |credit: usize| (credit >= pages - pages / 8).then(|| credit.saturating_sub(pages));
        if let Ok(credit) = self.credit.fetch_update(Relaxed, Relaxed, spend) {
            return (dense, credit.min(pages));
        }
        let last = self.outlook.load(Relaxed);
        let judged = [Outlook::Sparse, Outlook::Dense].into_iter().find(|&it| it as u8 == last);
        (Fill::ColdZeros(judged.unwrap_or(Outlook::Unknown)), 0)
    }

    /// Remembers that the block at `start` has taken `credit`, if that is any.
    #[inline]
    pub fn lend(&self, start: Page, credit: usize) {
        if credit > 0 {
            let loan = Loan::new(start, credit);
            self.replace(|old| old.0 == 0, loan).or_else(|| self.replace(Loan::is_written, loan));
        }
    }

    /// Forgets the block at `start`, and returns the credit that it is remembered to have taken.
    pub fn forget(&self, start: Page) -> usize {
        self.replace(|loan| loan.start() == start, Loan(0)).map_or(0, Loan::credit)
    }

    /// Puts `new` in place of the first loan that `matches`, and returns that one.
    fn replace(&self, matches: impl Fn(Loan) -> bool, new: Loan) -> Option<Loan> {
        let swap = |bits| matches(Loan(bits)).then_some(new.0);
        self.loans.iter().find_map(|slot| slot.fetch_update(Relaxed, Relaxed, swap).ok()).map(Loan)
    }

    /// Whether the loans that are sparse have fewer than `most` pages together. It marks those that it finds written.
    fn has_trapped_under(&self, memory: &Memory<impl Os>, most: usize) -> bool {
        // The blocks are the program's, so only the kernel may read them. If it will not, they count as sparse.
        let (mut probe, mut trapped) = (memory.os().data_probe(), 0);
        self.loans.iter().all(|slot| {
            let loan = Loan(slot.load(Relaxed));
            if !loan.is_written()
                && let Entry::Large { pages, watched: true } = memory.map().entry(loan.start())
            {
                // It may have been resized since. What it has grown by is as any memory that is not zeroed.
                let cleared = Run::new(loan.start(), pages.min(loan.credit()));
                if is_sparse(cleared, |page| probe(page.addr()) == Some(true)) {
                    trapped += cleared.len();
                } else {
                    let _ = slot.compare_exchange(loan.0, loan.0 | Loan::WRITTEN, Relaxed, Relaxed);
                }
            }
            trapped < most
        })
    }

    /// Looks at a big zeroed block that is being freed. It either earns credit, or is purged.
    ///
    /// This reads its bytes, since a block that the heap itself cleared is resident either way.
    #[inline(never)]
    pub fn judge(&self, memory: &Memory<impl Os>, block: &Claim) {
        let (run, taken) = (block.run(), self.forget(block.run().start));
        // SAFETY: the pages lie in `block`, which has more of them than there are samples.
        let is_zero = |page: Page| unsafe { memory.os().is_zero(Run::new(page, 1).extent()) };
        let is_dense = !is_sparse(run, |page| !is_zero(page));
        self.outlook.store(if is_dense { Outlook::Dense } else { Outlook::Sparse } as u8, Relaxed);
        // Twice, so that one table of about its own size does not keep a loop cold for good.
        let earns_all = || taken >= run.len() || self.has_trapped_under(memory, 2 * run.len());
        let earned = match is_dense {
            true if earns_all() => run.len(),
            true if taken > 0 => taken,
            _ => {
                memory.purge(block);
                return;
            }
        };
        // Credit for more than the heap holds would be for pages that have gone.
        let earn = |credit: usize| Some(memory.resident().get().min(credit + earned));
        let _ = self.credit.fetch_update(Relaxed, Relaxed, earn);
    }

    /// Lets the credit expire with the memory that earned it.
    pub fn expire(&self, resident: usize) {
        self.credit.fetch_min(resident, Relaxed);
    }
}
