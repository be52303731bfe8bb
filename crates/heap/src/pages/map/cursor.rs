//! What a thread remembers between searches, so that threads that collide keep apart.
//!
//! The lowest fit packs best, and reuses the pages that are likeliest to be in the CPU's cache. But
//! it sends every thread to the same run. So a thread that has lost a race is *crowded* for a while:
//! it looks for warm pages from a place of its own first, and seldom writes summaries.

use core::ptr;

use crate::geometry::{HUGE_PAGE, PAGE};
use crate::os::blank;
use crate::pages::run::{Page, Run};
use crate::policy::tuning::{CROWDED_FOR, SEARCHES_PER_SUMMARY};
use crate::sync::Cell;

pub struct SearchCursor {
    /// Searches until the thread stops being crowded.
    crowded_for: Cell<u32>,
    /// Chosen afresh at each loss. It stands for a fraction of any zone.
    place: Cell<u32>,
}
blank!(SearchCursor { crowded_for, place });

impl SearchCursor {
    pub fn reset(&self) {
        self.crowded_for.set(0);
    }

    #[inline]
    pub fn is_crowded(&self) -> bool {
        self.crowded_for.get() > 0
    }

    /// Notes that another thread was first at `page`.
    pub(super) fn note_loss(&self, page: Page) {
        self.crowded_for.set(CROWDED_FOR);
        // The cursor's address tells apart the threads that lose the same run. It is left out where a
        // failure must replay.
        let is_replayed = cfg!(any(tensalloc_loom, tensalloc_shuttle));
        let address = if is_replayed { 0 } else { ptr::from_ref(self).addr() };
        let salt = address / PAGE + self.place.get() as usize;
        self.place.set((page + salt).scatter() as u32);
    }

    /// Counts a search, and says whether it is to leave summaries behind.
    pub(super) fn begin_search(&self) -> bool {
        let left = self.crowded_for.get().saturating_sub(1);
        self.crowded_for.set(left);
        left.is_multiple_of(SEARCHES_PER_SUMMARY)
    }

    /// The thread's own number below `count`.
    pub(super) fn pick(&self, count: usize) -> usize {
        ((u128::from(self.place.get()) * count as u128) >> u32::BITS) as usize
    }

    /// Where in `zone` a crowded thread starts to look.
    pub(super) fn home(&self, zone: Run) -> Option<Page> {
        self.is_crowded().then(|| (zone.start + self.pick(zone.len())).floor(HUGE_PAGE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::Blank;

    const ZONE: Run = Run { start: Page(64 * HUGE_PAGE), end: Page(128 * HUGE_PAGE) };

    #[test]
    fn a_loss_is_forgotten_after_a_while() {
        let cursor = SearchCursor::blank();
        assert!(cursor.begin_search() && cursor.home(ZONE).is_none());
        cursor.note_loss(ZONE.start);
        let summaries = (1..CROWDED_FOR).filter(|_| cursor.begin_search()).count();
        assert_eq!(summaries as u32, CROWDED_FOR / SEARCHES_PER_SUMMARY);
        assert!(cursor.home(ZONE).is_some());
        assert!(cursor.begin_search() && cursor.home(ZONE).is_none());
    }

    #[test]
    fn losses_of_one_run_lead_to_homes_all_over_the_zone() {
        let cursor = SearchCursor::blank();
        let lose = |_| {
            cursor.note_loss(ZONE.start);
            cursor.home(ZONE).unwrap().0
        };
        let homes: std::collections::BTreeSet<_> = (0..64).map(lose).collect();
        assert!(homes.len() > 16, "{homes:?}");
        assert!(homes.iter().all(|home| (ZONE.start.0..ZONE.end.0).contains(home)));
    }
}
