//! One look at the followed huge pages, to find those that the program has written since the last.

use core::cell::Cell;

use super::FRONTS;
use super::front::starts_block;
use crate::geometry::HUGE_PAGE;
use crate::os::{Os, Presence};
use crate::pages::memory::Memory;
use crate::pages::run::{Page, Run};
use crate::policy::huge_pages::is_being_filled;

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

    /// Finds followed huge pages that are written, and unfollows them. It asks the kernel about those that a known
    /// writer would reach next, and about one in `stride` of the others that wait, chosen by `turn`.
    pub fn newly_written(&self, mut turn: usize, stride: usize) -> impl Iterator<Item = Run> {
        let (map, debt) = (self.memory.map(), self.memory.debt());
        let mut holds_data = self.memory.os().data_probe();
        // Where the last page that was found written ends, and the last that had been granted.
        let (mut written_to, mut granted_to) = (Page(0), Page(0));
        map.followed().filter(move |&whole| {
            let start = whole.start;
            let is_written = if map.is_huge(start) {
                // A writer enters a run of granted pages at its start.
                let may_be_reached = start == written_to || start != granted_to;
                granted_to = whole.end;
                !map.huge_page(start).is_owed()
                    || may_be_reached && debt.try_cancel(start, map, &mut holds_data)
            } else {
                turn += 1;
                let is_next =
                    start == written_to || start == granted_to || self.hint_in(whole).is_some();
                (is_next || turn.is_multiple_of(stride)) && self.inspect(whole)
            };
            if is_written {
                map.unfollow(whole);
                written_to = whole.end;
            }
            is_written
        })
    }

    /// The furthest hint that lies in `whole`.
    fn hint_in(&self, whole: Run) -> Option<Page> {
        self.hints.into_iter().filter(|&hint| whole.contains(hint)).max()
    }

    /// Says whether the program is filling `whole`, which has been waiting. If it is freed, or a little of it is
    /// written and no more is being, it waits no longer.
    fn inspect(&self, whole: Run) -> bool {
        let (map, follower) = (self.memory.map(), self.memory.follower());
        let (written, stretches) = self.count_written(whole);
        if written == 0 {
            if map.cold_pages(whole) == HUGE_PAGE {
                map.unfollow(whole);
            }
            return false;
        }
        // A hint this far into the huge page tells the next look how much this one saw.
        let (reached, hint) = (whole.start + written, self.hint_in(whole));
        let has_advanced = hint.is_none_or(|hint| hint < reached);
        let is_too_early = if is_being_filled(written) {
            // `Front::cleared` needs it full, to show that the owed page before it was filled with zeros.
            written < HUGE_PAGE && map.is_owed(Page(whole.start.0 - 1))
        } else {
            has_advanced && stretches == 1
        };
        if is_too_early {
            follower.hint(reached);
            if has_advanced && hint.is_some() {
                self.has_seen_progress.set(true);
            }
            return false;
        }
        follower.hint(whole.end);
        if !is_being_filled(written) {
            map.unfollow(if stretches > 1 { self.rest_of_table(whole) } else { whole });
        }
        is_being_filled(written)
    }

    /// The pages of `whole` that are written, and the stretches of neighbours that they make.
    fn count_written(&self, whole: Run) -> (usize, usize) {
        let (mut written, mut stretches, mut was_written) = (0, 0, false);
        self.memory.os().scan(whole.extent(), |_, presence| {
            let is_written = presence == Presence::Own;
            written += usize::from(is_written);
            stretches += usize::from(is_written && !was_written);
            was_written = is_written;
        });
        (written, stretches)
    }

    /// `whole`, which is written here and there, with the doubted pages that follow it in its block. That block
    /// has shown that it is a sparse table.
    fn rest_of_table(&self, whole: Run) -> Run {
        let map = self.memory.map();
        let is_same_table = |next: &Run| {
            map.is_followed(next.start)
                && map.huge_page(next.start).is_doubted()
                && !starts_block(map, *next)
        };
        let later = (1..).map(|nth| Run::new(whole.start + nth * HUGE_PAGE, HUGE_PAGE));
        later.take_while(is_same_table).fold(whole, Run::cover)
    }
}
