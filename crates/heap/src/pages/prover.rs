//! Finds out which warm pages the program never touched, and makes them cold again.
//!
//! A page turns warm when it is handed out, and is *unproven* until the kernel has said that it is
//! resident. The heap must not take an untouched reservation for memory that it holds: it would write
//! zeros to all of it for the next `calloc`, and let real memory grow as large again.

use super::memory::Memory;
use super::run::{Claim, Page, Run, coalesce};
use crate::geometry::{HUGE_PAGE, PAGE};
use crate::os::{Backing, Os, Presence, blank};
use crate::sync::{AtomicIsize, Relaxed};

pub struct Prover {
    /// The pages that have been found untouched since the last tick. Asking about a resident page costs
    /// far less than its fault did. Asking about the others is paid for by nothing, so it is rationed.
    spent: AtomicIsize,
}
blank!(Prover { spent });

impl Prover {
    pub fn renew(&self) {
        self.spent.store(0, Relaxed);
    }

    /// Settles the unproven pages of `claim`, unless a `ration` of pages has been found untouched lately
    /// or the kernel will not tell.
    pub fn try_settle(&self, memory: &Memory<impl Os>, claim: &Claim, ration: usize) {
        if self.spent.load(Relaxed) < ration as isize {
            self.ask(memory, claim, false);
        } else {
            withdraw_advice(memory, claim.run());
        }
    }

    /// Settles them whatever that costs.
    pub fn settle(&self, memory: &Memory<impl Os>, claim: &Claim) {
        self.ask(memory, claim, true);
    }

    #[cold]
    fn ask(&self, memory: &Memory<impl Os>, claim: &Claim, insists: bool) {
        let (run, os, map) = (claim.run(), memory.os(), memory.map());
        let purge = |untouched: Run| {
            if !untouched.is_empty() {
                self.spent.fetch_add(untouched.len() as isize, Relaxed);
                // SAFETY: the pages are part of `claim`.
                memory.purge(&unsafe { Claim::assume(untouched) });
            }
        };
        let mut open = Run::EMPTY;
        let mut see = |page: Page, presence| {
            let page = Run::new(page, 1);
            // SAFETY: the page is claimed.
            let is_zero = || unsafe { os.is_zero(page.extent()) };
            if presence == Presence::Absent || presence == Presence::Unknown && is_zero() {
                if page.start != open.end {
                    purge(core::mem::replace(&mut open, page));
                }
                open.end = page.end;
            }
        };
        let mut parts = map.select(run, |word| word.unproven());
        let Some(first) = parts.next() else { return };
        let doubtful = Run::between(first.start, parts.last().unwrap_or(first).end);
        let was_told =
            os.scan(doubtful.extent(), |addr, presence| see(Page(addr / PAGE), presence));
        if !was_told && insists {
            let pages = map.select(doubtful, |word| word.unproven()).flat_map(|part| part.cut(1));
            pages.for_each(|page| see(page.start, Presence::Unknown));
        }
        // A block is often a little longer than what is written. Purging that tail would make a loop
        // that reuses the block enter the kernel each time.
        if open.len() > 1 + (run.len() - map.cold_pages(run)) / 8 {
            purge(open);
        }
        if was_told || insists {
            map.set_unproven(doubtful, false);
        } else {
            self.spent.fetch_add(run.len() as isize, Relaxed);
            withdraw_advice(memory, run);
        }
    }
}

/// Undoes any advice for huge pages that the program gave for `block`, whose pages stay warm though they
/// may be untouched. NumPy gives it for each array of 4 MiB or more, and it would pass to the next block.
fn withdraw_advice(memory: &Memory<impl Os>, block: Run) {
    if block.len() > 2 * HUGE_PAGE {
        let is_small =
            |whole: &Run| memory.map().huge_page(whole.start).backing() == Backing::Small;
        coalesce(block.inner(HUGE_PAGE).cut(HUGE_PAGE).filter(is_small))
            .for_each(|small| memory.advise_small(small));
    }
}

#[inline]
pub fn has_unproven(memory: &Memory<impl Os>, run: Run) -> bool {
    memory.map().count(run, |word| word.unproven()) > 0
}
