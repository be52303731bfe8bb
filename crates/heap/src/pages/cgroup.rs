//! Keeps idle pages from pushing the process over its cgroup's memory limit.

use super::map::Kind;
use super::memory::Memory;
use crate::geometry::PAGE;
use crate::os::{Os, blank};
use crate::policy::headroom::Headroom;
use crate::policy::tuning::{CGROUP_MARGIN, SMALL_HEAP};
use crate::sync::{AtomicIsize, AtomicUsize, Relaxed};

/// What the last look at the cgroup found, in pages. The figures only steer, so they are Relaxed.
pub struct Cgroup {
    /// Zero if there was none.
    limit: AtomicUsize,
    /// The size at which the heap would leave the cgroup just its margin.
    roomy_below: AtomicUsize,
    /// What the heap may fault in before it looks again. A look reads several files.
    credit: AtomicIsize,
}
blank!(Cgroup { limit, roomy_below, credit });

impl Cgroup {
    #[inline]
    pub fn limit(&self) -> Option<usize> {
        Some(self.limit.load(Relaxed)).filter(|&pages| pages != 0)
    }

    /// Whether a heap of `resident` pages seems to reach into the margin.
    pub fn is_tight(&self, resident: usize) -> bool {
        self.limit().is_some() && resident > self.roomy_below.load(Relaxed)
    }

    /// Counts `pages` that are about to be faulted in, and makes room for them if a look is due.
    pub fn make_room(&self, memory: &Memory<impl Os>, pages: usize) {
        let credit = self.credit.fetch_sub(pages as isize, Relaxed) - pages as isize;
        // Half a small heap can always be had on credit, so a tiny program never looks.
        if credit < -((SMALL_HEAP / 2) as isize)
            && let Some(headroom) = self.look(memory, pages)
        {
            memory.purge_idle(headroom.surplus(|| memory.count_idle(|word| word.free(Kind::Warm))));
        }
    }

    /// Reads the cgroup's files. `pages` of the heap's count have yet to be faulted in.
    pub fn look(&self, memory: &Memory<impl Os>, pages: usize) -> Option<Headroom> {
        let headroom = memory.os().room().map(|room| Headroom {
            limit: room.limit / PAGE,
            left: (room.left / PAGE).saturating_sub(pages),
        });
        self.limit.store(headroom.map_or(0, |it| it.limit), Relaxed);
        // A look that finds no limit may only have failed to open a file.
        let spare = headroom.map_or(CGROUP_MARGIN, |it| it.left.saturating_sub(it.margin()));
        // Half, because the heap is not all that grows.
        self.credit.store((spare / 2) as isize, Relaxed);
        let headroom = headroom?;
        let roomy_below =
            (memory.resident().get() + headroom.left).saturating_sub(headroom.margin());
        self.roomy_below.store(roomy_below, Relaxed);
        Some(headroom)
    }
}
