//! Keeps idle pages from pushing the process over its cgroup's memory limit.

use super::Pool;
use crate::heap::geometry::PAGE;
use crate::heap::tuning::{
    CGROUP_MARGIN_MAX, CGROUP_MARGIN_ONE_IN, CGROUP_STEP, CGROUP_STEP_UNCONFINED,
};
use crate::os::{Os, blank};
use crate::sync::{AtomicBool, AtomicIsize, Relaxed};

pub struct Cgroup {
    /// Pages that the heap may fault in before it looks again. A look reads several files.
    credit: AtomicIsize,
    confined: AtomicBool,
}
blank!(Cgroup { credit, confined });

impl Cgroup {
    /// Whether the last look found a limit.
    pub fn is_confined(&self) -> bool {
        self.confined.load(Relaxed)
    }
}

impl<O: Os> Pool<O> {
    /// Counts `pages` that are about to be faulted in, and makes room for them if a look is due.
    pub(super) fn spend_cgroup_credit(&self, pages: usize) {
        let credit = self.cgroup.credit.fetch_sub(pages as isize, Relaxed);
        // A blank credit is zero, so the first look comes one step into the heap's life.
        if credit - (pages as isize) < -(CGROUP_STEP as isize) {
            self.purge_idle(self.cgroup_shortfall(pages));
        }
    }

    /// How many pages must go for the cgroup to keep its margin with `pages` more.
    pub fn cgroup_shortfall(&self, pages: usize) -> usize {
        let room = self.os.room();
        self.cgroup.confined.store(room.is_some(), Relaxed);
        let Some(room) = room else {
            self.cgroup.credit.store(CGROUP_STEP_UNCONFINED as isize, Relaxed);
            return 0;
        };
        let margin = CGROUP_MARGIN_MAX.min(room.limit / PAGE / CGROUP_MARGIN_ONE_IN);
        let (left, needed) = (room.left / PAGE, pages + margin);
        // Half, because the heap is not all that grows.
        self.cgroup.credit.store((left.saturating_sub(needed) / 2) as isize, Relaxed);
        needed.saturating_sub(left)
    }
}
