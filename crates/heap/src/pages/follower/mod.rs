//! Gives new blocks their huge pages as the program writes them.
//!
//! A program may allocate more at once than the [debt](super::debt) allows, and write it later, in any order
//! and from many threads. So each new huge page is *followed* until it is seen touched. It is either *granted*,
//! which means advised as huge on credit, or it *waits*. About once a millisecond the reclaimer *looks* for
//! the [`Front`]s at which the program is writing, and grants the pages that wait beside them.
//!
//! That is advice on pages that the reclaimer does not own. It changes no byte, but it splits a mapping,
//! which must not happen in the middle of a move, or once the addresses are the program's own. So the
//! reclaimer advises only followed pages, and [marks](super::map::PageMap::advising) them meanwhile. Whoever moves or
//! unmaps pages first [unfollows](super::map::PageMap::unfollow) them.

mod front;
mod grants;

use self::front::Front;
use super::memory::Memory;
use super::run::{Page, Run, coalesce};
use crate::geometry::{HUGE_PAGE, scaled};
use crate::os::{Os, Presence, blank};
use crate::policy::huge_pages::is_being_filled;
use crate::policy::tuning::FOLLOW_PROBES;
use crate::sync::{AtomicUsize, Relaxed};

/// The most fronts that get credit at one look.
const FRONTS: usize = scaled(32, 1);

/// Its figures only steer, so they are Relaxed.
#[repr(align(64))]
pub struct Follower {
    /// A ring of huge pages that the program is likely to reach next.
    hints: [AtomicUsize; FRONTS],
    next_hint: AtomicUsize,
    looks: AtomicUsize,
    /// The process's anonymous memory at the last look.
    anonymous: AtomicUsize,
}
blank!(Follower { hints, next_hint, looks, anonymous });

impl Follower {
    /// Notes that the program is likely to write the huge page at `page` soon.
    pub fn hint(&self, page: Page) {
        self.hints[self.next_hint.fetch_add(1, Relaxed) % FRONTS].store(page.0, Relaxed);
    }

    /// Looks once. Says whether the program is writing near a page that waits, or `None` if none does.
    pub fn follow(&self, memory: &Memory<impl Os>) -> Option<bool> {
        let map = memory.map();
        let waiting = map.followed().filter(|whole| !map.is_huge(whole.start)).count();
        if waiting == 0 {
            return None;
        }
        let anonymous = memory.os().anonymous_memory()?;
        // If that has not changed, no new page has been touched.
        if self.anonymous.swap(anonymous, Relaxed) == anonymous {
            return Some(false);
        }
        let (mut fronts, mut count) = ([Front::NONE; FRONTS], 0);
        let written = self.newly_written(memory, waiting.div_ceil(FOLLOW_PROBES));
        for front in coalesce(written).map(Front::new) {
            memory.debt().cancel(front.cleared(memory), map);
            if count < FRONTS && front.waiting(map).next().is_some() {
                fronts[count] = front;
                count += 1;
            }
        }
        grants::serve(memory, &fronts[..count]);
        Some(count > 0)
    }

    /// Finds followed huge pages that are written, and unfollows them. It asks the kernel about those that a known writer
    /// would reach next, and about one in `stride` of the others that wait.
    fn newly_written(&self, memory: &Memory<impl Os>, stride: usize) -> impl Iterator<Item = Run> {
        let (map, debt) = (memory.map(), memory.debt());
        let hints = self.hints.each_ref().map(|hint| Page(hint.load(Relaxed)));
        let (mut turn, mut holds_data) =
            (self.looks.fetch_add(1, Relaxed), memory.os().data_probe());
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
                let is_next = start == written_to || start == granted_to || hints.contains(&start);
                (is_next || turn % stride == 0) && self.inspect(memory, whole)
            };
            if is_written {
                map.unfollow(whole);
                written_to = whole.end;
            }
            is_written
        })
    }

    /// Says whether the program is filling `whole`, which has been waiting. If it is touched or freed, it waits
    /// no longer.
    fn inspect(&self, memory: &Memory<impl Os>, whole: Run) -> bool {
        let (map, written) = (memory.map(), memory.count_pages(whole, Presence::Own));
        // Only once it is full can it show that the page before it was filled with zeros.
        if is_being_filled(written) && written < HUGE_PAGE && map.is_owed(Page(whole.start.0 - 1)) {
            self.hint(whole.start);
            return false;
        }
        if written > 0 {
            self.hint(whole.end);
        }
        if written > 0 || map.cold_pages(whole) == HUGE_PAGE {
            map.unfollow(whole);
        }
        is_being_filled(written)
    }
}
