//! What a thread has done, for any thread to read. Nothing is published through it, so all is Relaxed.

use crate::os::blank;
use crate::sync::{AtomicUsize, Relaxed};

/// One of a thread's figures. Each wraps, and for the first four only the sum over all threads counts.
#[derive(Clone, Copy)]
pub enum Figure {
    /// Bytes of small blocks taken from spans, and returned to them.
    SmallTaken,
    SmallReturned,
    /// Bytes of large blocks allocated, less those freed.
    Large,
    /// Roughly, calls made.
    Calls,
    /// [`Calls`](Self::Calls) at the last decay, which shows a thread that has slept since.
    CallsSeen,
    /// The most that [`ThreadStats::held`] has been since the thread last gave way to a limit.
    HeldPeak,
    /// Bytes that have passed through the slow paths while the reclaimer was due.
    Overdue,
    /// Bytes allocated and freed, while the thread counts them.
    #[cfg_attr(tensalloc_loom, expect(dead_code, reason = "only the global heap counts"))]
    Allocated,
    Freed,
}

pub struct ThreadStats {
    figures: [AtomicUsize; Figure::Freed as usize + 1],
}
blank!(ThreadStats { figures });

impl ThreadStats {
    #[inline]
    pub fn get(&self, figure: Figure) -> usize {
        self.figures[figure as usize].load(Relaxed)
    }

    #[inline]
    pub fn set(&self, figure: Figure, value: usize) {
        self.figures[figure as usize].store(value, Relaxed);
    }

    /// For the one thread that writes the figure, which needs no locked instruction.
    #[inline]
    pub fn add(&self, figure: Figure, change: usize) {
        self.set(figure, self.get(figure).wrapping_add(change));
    }

    pub fn add_shared(&self, figure: Figure, change: usize) {
        self.figures[figure as usize].fetch_add(change, Relaxed);
    }

    /// The bytes in small blocks that are live or in bins.
    pub fn small(&self) -> usize {
        self.get(Figure::SmallTaken).wrapping_sub(self.get(Figure::SmallReturned))
    }

    /// The same with the large blocks that are live.
    pub fn held(&self) -> usize {
        self.small().wrapping_add(self.get(Figure::Large))
    }
}
