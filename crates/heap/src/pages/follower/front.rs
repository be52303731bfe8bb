//! A place at which the program is writing new memory.

use core::iter;

use crate::geometry::{HUGE_PAGE, scaled};
use crate::os::{Os, Presence};
use crate::pages::map::{Entry, PageMap};
use crate::pages::memory::Memory;
use crate::pages::run::{Page, Run};
use crate::policy::huge_pages::lead;

#[derive(Clone, Copy)]
pub struct Front {
    /// The huge pages in a row that one look has found newly written.
    written: Run,
    /// How many huge pages the program may get through before the next look.
    lead: usize,
}

impl Front {
    pub const NONE: Self = Self { written: Run::EMPTY, lead: 0 };

    pub fn new(written: Run) -> Self {
        Self { written, lead: lead(written.len() / HUGE_PAGE) }
    }

    /// The same place, for a writer that has got through the `earlier` pages too, and so is faster.
    pub fn after(self, earlier: Run) -> Self {
        Self { lead: lead((earlier.len() + self.written.len()) / HUGE_PAGE), ..self }
    }

    pub fn is_near(self, page: Page) -> bool {
        let reach = self.lead * HUGE_PAGE;
        page < self.written.end + reach && self.written.start <= page + reach
    }

    pub fn is_ahead(self, whole: Run) -> bool {
        whole.start >= self.written.end
    }

    /// The huge pages that wait among those that the program will reach next: the ones ahead, and where those
    /// end, the ones behind, since it may be going through its blocks backwards.
    ///
    /// Doubted pages count only ahead of a writer that is on such pages.
    pub fn waiting(self, map: &PageMap) -> impl Iterator<Item = Run> {
        let is_followed = |whole: &Run| map.is_followed(whole.start);
        let is_doubted = |page| map.huge_page(page).is_doubted();
        let is_on_doubted = is_doubted(Page(self.written.end.0 - 1));
        let ahead = Run::new(self.written.end, self.lead * HUGE_PAGE)
            .cut(HUGE_PAGE)
            .take_while(move |it| is_followed(it) && (is_on_doubted || !is_doubted(it.start)));
        let behind = before(self.written.start)
            .take(2 * self.lead)
            .filter(move |it| is_followed(it) && !is_doubted(it.start));
        let followed = ahead.chain(behind).take(self.lead);
        followed.filter(|&whole| !map.is_huge(whole.start) && map.cold_pages(whole) == 0)
    }

    /// The owed huge pages that this front shows to have been filled with zeros.
    ///
    /// Those look untouched, but small pages do not. So a program that has run on from huge pages, and has
    /// cleared 2 MiB of small ones, has written what lies before those in the same block.
    pub fn cleared(self, memory: &Memory<impl Os>) -> Run {
        /// The huge pages that a writer may have got through before it is seen.
        const UNSEEN: usize = scaled(16, 4);
        let map = memory.map();
        let is_owed = |whole: &Run| map.is_owed(whole.start);
        let Some(last) = before(self.written.start).take(UNSEEN).find(is_owed) else {
            return Run::EMPTY;
        };
        let small = Run::new(last.end, HUGE_PAGE);
        let is_blank = |run: Run| {
            memory.count_pages(run, Presence::Own) == run.len()
                && memory.os().is_blank(run.extent())
        };
        if map.is_huge(small.start)
            || starts_block(map, small)
            || !is_blank(small.first(1))
            || memory.count_pages(small, Presence::Own) < HUGE_PAGE
        {
            return Run::EMPTY;
        }
        let same_block = |whole: &Run| !starts_block(map, Run::new(whole.start + 1, HUGE_PAGE));
        let owed = || before(last.end).take_while(|whole| is_owed(whole) && same_block(whole));
        // One of them is read whole, in case they are a sparse table that the zeros only follow.
        let picked = owed().nth(last.start.scatter() % owed().count().max(1));
        let is_cleared = picked.is_some_and(is_blank);
        let first = owed().last().filter(|_| is_cleared);
        first.map_or(Run::EMPTY, |first| Run::between(first.start, last.end))
    }
}

/// Whether a block or a span starts in `run`.
pub fn starts_block(map: &PageMap, run: Run) -> bool {
    run.cut(1).any(|page| map.entry(page.start) != Entry::None)
}

/// The huge pages before `end`, nearest first.
fn before(end: Page) -> impl Iterator<Item = Run> {
    let previous = |page: &Page| page.0.checked_sub(HUGE_PAGE).map(Page);
    iter::successors(previous(&end), previous).map(|start| Run::new(start, HUGE_PAGE))
}
