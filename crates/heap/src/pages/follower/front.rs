//! A place at which the program is writing new memory.

use core::iter;

use crate::geometry::HUGE_PAGE;
use crate::os::{Os, Presence};
use crate::pages::map::{Entry, PageMap};
use crate::pages::memory::Memory;
use crate::pages::run::{Page, Run};
use crate::policy::huge_pages::lead;

/// The huge pages in a row that one look has found newly written.
#[derive(Clone, Copy)]
pub struct Front(Run);

impl Front {
    pub const NONE: Self = Self(Run::EMPTY);

    pub fn new(written: Run) -> Self {
        Self(written)
    }

    /// This front, begun at the `earlier` pages that its writer has got through too.
    pub fn with(self, earlier: Run) -> Self {
        Self(self.0.cover(earlier))
    }

    /// How many huge pages the program may get through before the next look.
    fn lead(self) -> usize {
        lead(self.0.len() / HUGE_PAGE)
    }

    pub fn is_near(self, page: Page) -> bool {
        let reach = self.lead() * HUGE_PAGE;
        page < self.0.end + reach && self.0.start <= page + reach
    }

    pub fn is_behind(self, whole: Run) -> bool {
        whole.start < self.0.start
    }

    pub fn contains(self, whole: Run) -> bool {
        self.0.contains(whole.start)
    }

    /// Ends the following of any of its pages that were only begun.
    pub fn unfollow(self, map: &PageMap) {
        map.unfollow(self.0);
    }

    /// The huge pages that wait among those that the program will reach next: any that it has only begun, the
    /// ones ahead, and where those end, the ones behind, since it may be going through its blocks backwards.
    ///
    /// Those of a block that may be a sparse table wait for a writer that is in such a block.
    pub fn waiting(self, map: &PageMap) -> impl Iterator<Item = Run> {
        let is_followed = |whole: &Run| map.is_followed(whole.start);
        let is_doubted = |whole: &Run| map.huge_page(whole.start).is_doubted();
        let is_in_doubted = is_doubted(&self.0.skip(self.0.len() - HUGE_PAGE));
        let begun = self.0.cut(HUGE_PAGE).filter(is_followed);
        let ahead = Run::new(self.0.end, self.lead() * HUGE_PAGE)
            .cut(HUGE_PAGE)
            .take_while(move |whole| is_followed(whole) && (is_in_doubted || !is_doubted(whole)));
        let behind = before(self.0.start)
            .take(2 * self.lead())
            .filter(move |whole| is_followed(whole) && !is_doubted(whole));
        let followed = begun.chain(ahead.chain(behind).take(self.lead()));
        followed.filter(|&whole| !map.is_huge(whole.start) && map.cold_pages(whole) == 0)
    }

    /// The owed huge pages that this front shows to have been filled with zeros.
    ///
    /// Those look untouched, but small pages do not. So a program that has run on from huge pages, and has
    /// cleared 2 MiB of small ones, has written what lies before those in the same block.
    pub fn cleared(self, memory: &Memory<impl Os>) -> Run {
        /// The huge pages that a writer may have got through before it is seen.
        const UNSEEN: usize = 16;
        let map = memory.map();
        let is_owed = |whole: &Run| map.is_owed(whole.start);
        let Some(last) = before(self.0.start).take(UNSEEN).find(is_owed) else { return Run::EMPTY };
        let small = Run::new(last.end, HUGE_PAGE);
        let starts_block = |run: Run| run.cut(1).any(|page| map.entry(page.start) != Entry::None);
        let is_blank = |run: Run| {
            memory.count_pages(run, Presence::Absent) == 0 && memory.os().is_blank(run.extent())
        };
        if map.is_huge(small.start)
            || starts_block(small)
            || !is_blank(small.first(1))
            || memory.count_pages(small, Presence::Own) < HUGE_PAGE
        {
            return Run::EMPTY;
        }
        let same_block = |whole: &Run| !starts_block(Run::new(whole.start + 1, HUGE_PAGE));
        let owed = || before(last.end).take_while(|whole| is_owed(whole) && same_block(whole));
        // One of them is read whole, in case they are a sparse table that the zeros only follow.
        let picked = owed().nth(last.start.scatter() % owed().count().max(1));
        let is_cleared = picked.is_some_and(is_blank);
        let first = owed().last().filter(|_| is_cleared);
        first.map_or(Run::EMPTY, |first| Run::between(first.start, last.end))
    }
}

/// The huge pages before `end`, nearest first.
fn before(end: Page) -> impl Iterator<Item = Run> {
    let previous = |page: &Page| page.0.checked_sub(HUGE_PAGE).map(Page);
    iter::successors(previous(&end), previous).map(|start| Run::new(start, HUGE_PAGE))
}
