//! The pages that a thread keeps for small blocks: a run to cut new spans from, and empty spans.

use super::slots::{Counter, RunSlot};
use crate::geometry::{PAGE, PARKED_SPANS};
use crate::os::blank;
use crate::pages::{Claim, Run};
use crate::policy::tuning::{SPAN_BYTES, SPAN_RESERVE};
use crate::records::Id;
use crate::sync::{Acquire, AtomicU32, Cell, Relaxed, Release};

#[repr(C, align(64))]
pub struct SpanReserve {
    /// Taken together, so that a thread's spans lie together.
    pages: RunSlot,
    parked_count: Counter,
    /// Spans that were empty when they came here. They stay on the free list, and may be in use again.
    parked: [AtomicU32; PARKED_SPANS],
}
blank!(SpanReserve { pages, parked_count, parked });

impl SpanReserve {
    /// About how many pages the parked spans would give, if they are all still empty.
    pub fn parked_pages(&self) -> usize {
        self.parked_count.get() * (SPAN_BYTES / PAGE)
    }

    pub fn drain_parked(&self, mut retire: impl FnMut(Id)) {
        let full = self.parked.iter().filter(|slot| slot.load(Relaxed) != 0);
        // Acquire pairs with the Release in `park`.
        for id in full.filter_map(|slot| Id::from_bits(slot.swap(0, Acquire))) {
            self.parked_count.note_drained(1);
            retire(id);
        }
    }

    pub fn take_pages(&self) -> Option<Claim> {
        self.pages.peek().and_then(|_| self.pages.take())
    }

    /// The pages and the parked spans, while no thread changes them. For the checker.
    pub fn contents(&self) -> (Option<Run>, impl Iterator<Item = Id>) {
        (self.pages.peek(), self.parked.iter().filter_map(|slot| Id::from_bits(slot.load(Relaxed))))
    }
}

/// What only the owner knows.
pub struct ReserveNotes {
    /// The pages to ask for next.
    next_size: Cell<usize>,
    next_parked: Cell<usize>,
}
blank!(ReserveNotes { next_size, next_parked });

#[derive(Clone, Copy)]
pub struct ReserveOwner<'a> {
    reserve: &'a SpanReserve,
    notes: &'a ReserveNotes,
}

impl<'a> ReserveOwner<'a> {
    pub(super) fn new(reserve: &'a SpanReserve, notes: &'a ReserveNotes) -> Self {
        Self { reserve, notes }
    }

    pub(super) fn reset(self) {
        self.notes.next_size.set(0);
    }

    /// Keeps a span that the caller may retire. Returns the one that it displaces.
    pub fn park(self, span: Id) -> Option<Id> {
        let turn = self.notes.next_parked.get() % PARKED_SPANS;
        self.notes.next_parked.set(turn + 1);
        // Release pairs with the Acquire in `drain_parked`.
        let displaced = Id::from_bits(self.reserve.parked[turn].swap(span.bits(), Release));
        self.reserve.parked_count.change(usize::from(displaced.is_none()), 0);
        displaced
    }

    /// How many pages to take for a span of `pages` and those after it. It doubles with use.
    pub fn next_size(self, pages: usize) -> usize {
        let size = self.notes.next_size.get().max(pages);
        self.notes.next_size.set(SPAN_RESERVE.min(2 * size));
        size
    }

    /// Keeps pages, after [`SpanReserve::take_pages`] has emptied the slot.
    pub fn put_pages(self, claim: Claim) {
        self.reserve.pages.put(claim);
    }
}
