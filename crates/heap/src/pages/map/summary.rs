//! Cached summaries of the runs in a group or a region, which let a search skip it, as in Go's
//! page allocator.
//!
//! Whoever changes a bitmap marks the summaries above it unknown, and whoever searches an unknown
//! part in vain may compute its summary. So a part that is in constant use stays unknown, and nobody
//! writes its summary at all.

use crate::geometry::REGION;
use crate::os::blank;
use crate::pages::run::{Run, coalesce};
use crate::sync::{AtomicU64, Relaxed, SeqCst, fence};

/// The free pages that a search may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Warm,
    Cold,
    Any,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Warm, Self::Cold, Self::Any];
}

/// The lengths of the run at a part's start, of its longest run, and of the run at its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub head: usize,
    pub longest: usize,
    pub tail: usize,
}

impl Summary {
    const FIELD: u32 = REGION.ilog2() + 1;

    /// Summarises `part` from its `runs`, which ascend.
    pub fn of(part: Run, runs: impl Iterator<Item = Run>) -> Self {
        coalesce(runs).fold(Self::default(), |summary, run| summary.with(part, run))
    }

    /// The summary of `part` with its next `run`, which does not touch the last.
    #[inline]
    pub(super) fn with(self, part: Run, run: Run) -> Self {
        Self {
            head: if run.start == part.start { run.len() } else { self.head },
            longest: self.longest.max(run.len()),
            tail: if run.end == part.end { run.len() } else { 0 },
        }
    }

    /// The runs at the two ends of `part`. If it is all one run, that is the first.
    pub fn edges(self, part: Run) -> [Run; 2] {
        let tail = if self.head == part.len() { 0 } else { self.tail };
        [part.first(self.head), part.skip(part.len() - tail)]
    }

    fn pack(self) -> u64 {
        (self.head | self.longest << Self::FIELD | self.tail << (2 * Self::FIELD)) as u64
    }

    #[inline]
    fn unpack(bits: u64) -> Self {
        let field = |index| (bits >> (index * Self::FIELD)) as usize & ((1 << Self::FIELD) - 1);
        Self { head: field(0), longest: field(1), tail: field(2) }
    }
}

/// One part's summary for each [`Kind`].
pub struct Summaries {
    /// A packed [`Summary`], or [`UNKNOWN`](Self::UNKNOWN) alone, or that plus the ticket of a
    /// thread that is computing it.
    cells: [AtomicU64; Kind::ALL.len()],
}
blank!(Summaries { cells });

impl Summaries {
    const UNKNOWN: u64 = 1 << 63;

    #[inline]
    pub fn get(&self, kind: Kind) -> Option<Summary> {
        let bits = self.cells[kind as usize].load(Relaxed);
        (bits & Self::UNKNOWN == 0).then(|| Summary::unpack(bits))
    }

    /// The summary. An unknown one is computed, and kept unless another thread has the ticket.
    pub(super) fn get_or_compute(&self, kind: Kind, compute: impl FnOnce() -> Summary) -> Summary {
        self.get(kind).unwrap_or_else(|| {
            let cell = &self.cells[kind as usize];
            // No other computation under way has this local's address.
            let ticket = Self::UNKNOWN | (&raw const cell).addr() as u64;
            // Threads that replaced each other's tickets would never get a summary kept. One that a
            // stopped thread leaves behind goes with the next change.
            let take = |bits| (bits == Self::UNKNOWN).then_some(ticket);
            if cell.fetch_update(Relaxed, Relaxed, take).is_err() {
                return compute();
            }
            // Pairs with the fences in `Region::invalidate`: either `compute` sees a change, or the thread
            // that made it sees the ticket and removes it.
            fence(SeqCst);
            let summary = compute();
            let _ = cell.compare_exchange(ticket, summary.pack(), Relaxed, Relaxed);
            summary
        })
    }

    #[inline]
    pub(super) fn forget(&self) {
        for cell in &self.cells {
            if cell.load(Relaxed) != Self::UNKNOWN {
                cell.swap(Self::UNKNOWN, Relaxed);
            }
        }
    }
}
