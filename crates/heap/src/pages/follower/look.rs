//! One look at the followed huge pages, to find those that the program has written since the last.

use core::cell::Cell;

use super::FRONTS;
use crate::geometry::HUGE_PAGE;
use crate::os::{Os, Presence};
use crate::pages::memory::Memory;
use crate::pages::run::{Page, Run};
use crate::policy::huge_pages::{is_being_filled, is_worth_collapsing};

pub struct Look<'a, O> {
    memory: &'a Memory<O>,
    /// The follower's hints, as they were when the look began.
    hints: [Page; FRONTS],
    has_seen_progress: Cell<bool>,
}

impl<'a, O: Os> Look<'a, O> {
    pub fn new(memory: &'a Memory<O>, hints: [Page; FRONTS]) -> Self {
        Self { memory, hints, has_seen_progress: Cell::new(false) }
    }

    /// Whether a writer has got further into a huge page that cannot be judged yet.
    pub fn has_seen_progress(&self) -> bool {
        self.has_seen_progress.get()
    }

    /// Finds followed huge pages that are written, and unfollows them, but for those that are worth collapsing.
    /// It asks the kernel about those that a known writer would reach next, and about one in `stride` of the
    /// others that wait, chosen by `turn`.
    pub fn newly_written(&self, mut turn: usize, stride: usize) -> impl Iterator<Item = Run> {
        let (map, debt) = (self.memory.map(), self.memory.debt());
        let mut holds_data = self.memory.os().data_probe();
        // Where the last page that was found written ends, and the last that had been granted.
        let (mut written_to, mut granted_to) = (Page(0), Page(0));
        map.followed().filter(move |&whole| {
            let start = whole.start;
            let (is_written, is_begun) = if map.is_huge(start) {
                // A writer enters a run of granted pages at its start.
                let may_be_reached = start == written_to || start != granted_to;
                granted_to = whole.end;
                let is_written = !map.huge_page(start).is_owed()
                    || may_be_reached && debt.try_cancel(start, map, &mut holds_data);
                (is_written, false)
            } else {
                turn += 1;
                let is_next =
                    start == written_to || start == granted_to || self.hint_in(whole).is_some();
                let written =
                    (is_next || turn % stride == 0).then(|| self.inspect(whole)).flatten();
                // One that was found by chance may have been left half written long ago.
                (written.is_some(), is_next && written.is_some_and(is_worth_collapsing))
            };
            if is_written && !is_begun {
                map.unfollow(whole);
            }
            if is_written {
                written_to = whole.end;
            }
            is_written
        })
    }

    /// The furthest hint that lies in `whole`.
    fn hint_in(&self, whole: Run) -> Option<Page> {
        self.hints.into_iter().filter(|&hint| whole.contains(hint)).max()
    }

    /// How many pages of `whole`, which has been waiting, are written, if the program is filling it. If it is
    /// freed, or only touched, it waits no longer.
    fn inspect(&self, whole: Run) -> Option<usize> {
        let (map, follower) = (self.memory.map(), self.memory.follower());
        let count = |run| self.memory.count_pages(run, Presence::Own);
        let written = count(whole);
        if written == 0 {
            if map.cold_pages(whole) == HUGE_PAGE {
                map.unfollow(whole);
            }
            return None;
        }
        let reached = whole.start + written;
        let hint = self.hint_in(whole);
        let has_advanced = hint.is_none_or(|hint| hint < reached);
        let is_too_early = if is_being_filled(written) {
            // Only once it is full can it show that the page before it was filled with zeros.
            written < HUGE_PAGE && map.is_owed(Page(whole.start.0 - 1))
        } else {
            has_advanced && count(whole.first(written)) == written
        };
        if is_too_early {
            follower.hint(reached);
            if has_advanced && hint.is_some() {
                self.has_seen_progress.set(true);
            }
            return None;
        }
        follower.hint(whole.end);
        if !is_being_filled(written) {
            self.give_up(whole, has_advanced);
        }
        is_being_filled(written).then_some(written)
    }

    /// Unfollows `whole`, of which little is written. If that `is_scattered` and the block may be a sparse table,
    /// then it is one, and the rest of it is unfollowed too.
    fn give_up(&self, whole: Run, is_scattered: bool) {
        let map = self.memory.map();
        let is_doubted = |page: Page| map.is_followed(page) && map.huge_page(page).is_doubted();
        let table =
            (0..).take_while(|nth| is_scattered && is_doubted(whole.start + nth * HUGE_PAGE));
        map.unfollow(Run::new(whole.start, table.count().max(1) * HUGE_PAGE));
    }
}
