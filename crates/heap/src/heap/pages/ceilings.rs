//! The limits that the system puts on the whole process: a cgroup's on memory, and `ulimit -v` or
//! strict overcommit on addresses.
//!
//! The heap shares them with whatever else the program maps, which it does not see coming. So near a
//! limit it keeps little that is free. These figures only steer that, so all are Relaxed.

use super::Pool;
use super::bits::Kind;
use crate::heap::geometry::PAGE;
use crate::heap::tuning::{
    CGROUP_MARGIN_MAX, CGROUP_STEP, CGROUP_STEP_UNCONFINED, CONFINED_IDLE_ONE_IN,
};
use crate::os::{Os, Room, blank};
use crate::sync::{AtomicIsize, AtomicUsize, Relaxed};

/// In pages.
pub struct Ceilings {
    /// The cgroup's limit at the last look, or zero if there was none.
    memory: AtomicUsize,
    /// The size at which the heap would have left the cgroup just its margin, at the last look.
    roomy_below: AtomicUsize,
    /// What the heap may fault in before it looks again. A look reads several files.
    credit: AtomicIsize,
    /// The limit on addresses at the last look, or zero if there was none.
    addresses: AtomicUsize,
}
blank!(Ceilings { memory, roomy_below, credit, addresses });

impl Ceilings {
    #[inline]
    pub fn addresses(&self) -> Option<usize> {
        Some(self.addresses.load(Relaxed)).filter(|&pages| pages != 0)
    }

    /// The lower of the two limits, if there is any.
    #[inline]
    pub fn lowest(&self) -> Option<usize> {
        let below = |limit: &AtomicUsize| limit.load(Relaxed).wrapping_sub(1);
        below(&self.memory).min(below(&self.addresses)).checked_add(1)
    }

    /// Whether a heap of `resident` pages seems to reach into the cgroup's margin.
    pub fn is_cgroup_tight(&self, resident: usize) -> bool {
        self.memory.load(Relaxed) != 0 && resident > self.roomy_below.load(Relaxed)
    }
}

/// A cgroup's room in pages, and what follows from it.
#[derive(Clone, Copy, Debug)]
pub struct Headroom {
    limit: usize,
    left: usize,
}

impl Headroom {
    /// What is left of `room` once `pages` more have been faulted in.
    fn after(room: Room, pages: usize) -> Self {
        Self { limit: room.limit / PAGE, left: (room.left / PAGE).saturating_sub(pages) }
    }

    /// The room that lets the program grow unseen until the reclaimer next looks.
    fn margin(self) -> usize {
        CGROUP_MARGIN_MAX.min(self.limit / 2)
    }

    /// How much the program can grow before idle pages could be what takes it past the limit.
    pub fn safe_growth(self) -> usize {
        self.left.max(self.margin())
    }

    /// Whether even the free pages inside spans should go.
    pub fn is_critical(self) -> bool {
        self.left < self.margin() / 4
    }

    /// How many of the `idle` pages must go. A few stay, or a program that lives inside the margin
    /// would fault in every block.
    pub fn surplus(self, idle: impl FnOnce() -> usize) -> usize {
        let spared = (self.limit / CONFINED_IDLE_ONE_IN).min(self.left / 2);
        match self.margin().saturating_sub(self.left) {
            0 => 0,
            short => short.min(idle().saturating_sub(spared)),
        }
    }
}

impl<O: Os> Pool<O> {
    /// Counts `pages` that are about to be faulted in, and makes room for them if a look is due.
    pub(super) fn spend_cgroup_credit(&self, pages: usize) {
        let credit = self.ceilings.credit.fetch_sub(pages as isize, Relaxed);
        // A blank credit is zero, so the first look comes one step into the heap's life.
        if credit - (pages as isize) < -(CGROUP_STEP as isize)
            && let Some(headroom) = self.look_at_cgroup(pages)
        {
            self.purge_idle(headroom.surplus(|| self.idle_pages()));
        }
    }

    /// Reads the cgroup's files. `pages` of the heap's count have yet to be faulted in.
    pub fn look_at_cgroup(&self, pages: usize) -> Option<Headroom> {
        let (ceilings, headroom) =
            (&self.ceilings, self.os.room().map(|it| Headroom::after(it, pages)));
        ceilings.memory.store(headroom.map_or(0, |it| it.limit), Relaxed);
        let Some(headroom) = headroom else {
            ceilings.credit.store(CGROUP_STEP_UNCONFINED as isize, Relaxed);
            return None;
        };
        let roomy_below =
            (self.budget.resident() + headroom.left).saturating_sub(headroom.margin());
        ceilings.roomy_below.store(roomy_below, Relaxed);
        // Half, because the heap is not all that grows.
        ceilings
            .credit
            .store((headroom.left.saturating_sub(headroom.margin()) / 2) as isize, Relaxed);
        Some(headroom)
    }

    /// Asks the kernel for the limit on addresses, which the program can change at any time.
    pub fn look_at_addresses(&self) -> Option<usize> {
        let limit = self.os.address_limit().map(|bytes| bytes.div_ceil(PAGE));
        if limit != self.ceilings.addresses() {
            self.ceilings.addresses.store(limit.unwrap_or(0), Relaxed);
        }
        limit
    }

    /// The pages that are free and warm.
    pub fn idle_pages(&self) -> usize {
        self.map.regions().map(|(_, run)| self.map.count(run, |word| word.free(Kind::Warm))).sum()
    }
}
