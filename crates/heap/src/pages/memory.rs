//! The kernel's memory under the page map, and the calls that change it.
//!
//! Invariants: a cold page reads as zeros, and `resident` counts the warm ones. One touch makes a huge
//! page resident, so addresses are advised as huge only while they are all warm or all cold.

use super::counters::{Events, Limit, Resident};
use super::debt::Debt;
use super::demand::Demand;
use super::follower::Follower;
use super::map::{Kind, PageMap, Word};
use super::run::{Claim, Page, Run};
use super::splits::SplitBudget;
use crate::geometry::{Bits, HUGE_PAGE, PAGE};
use crate::os::{Backing, Blank, Os, Presence};
use crate::policy::footprint::Footprint;
use crate::sync::{AtomicBool, Relaxed};

pub struct Memory<O> {
    os: O,
    map: PageMap,
    limit: Limit,
    resident: Resident,
    demand: Demand,
    debt: Debt,
    follower: Follower,
    splits: SplitBudget,
    purges: Events,
    /// The program has asked that no page ever leave its address.
    pinned: AtomicBool,
    /// A purge has failed, as it does on locked pages.
    has_failed: AtomicBool,
}

impl<O: Os> Memory<O> {
    pub fn new(os: O) -> Self {
        Self {
            os,
            map: Blank::blank(),
            limit: Blank::blank(),
            resident: Blank::blank(),
            demand: Blank::blank(),
            debt: Blank::blank(),
            follower: Blank::blank(),
            splits: Blank::blank(),
            purges: Blank::blank(),
            pinned: Blank::blank(),
            has_failed: Blank::blank(),
        }
    }

    #[inline]
    pub fn os(&self) -> &O {
        &self.os
    }

    #[inline]
    pub fn map(&self) -> &PageMap {
        &self.map
    }

    pub fn limit(&self) -> &Limit {
        &self.limit
    }

    pub fn resident(&self) -> &Resident {
        &self.resident
    }

    #[inline]
    pub fn demand(&self) -> &Demand {
        &self.demand
    }

    pub fn debt(&self) -> &Debt {
        &self.debt
    }

    pub fn follower(&self) -> &Follower {
        &self.follower
    }

    pub fn purges(&self) -> &Events {
        &self.purges
    }

    pub fn footprint(&self) -> Footprint {
        self.resident.footprint(self.limit.get())
    }

    #[inline]
    pub fn is_over_limit(&self) -> bool {
        self.limit.is_set() && self.resident.get() > self.limit.get()
    }

    /// Whether pages must be neither purged, moved nor unmapped.
    pub fn is_pinned(&self) -> bool {
        self.pinned.load(Relaxed)
    }

    pub fn set_pinned(&self, pinned: bool) {
        self.pinned.store(pinned, Relaxed);
    }

    /// Whether freed pages can be expected to turn cold.
    pub fn can_purge(&self) -> bool {
        !self.is_pinned() && !self.has_failed.load(Relaxed)
    }

    /// Pages in a kernel page.
    pub fn kernel_page(&self) -> usize {
        self.os.page_size() / PAGE
    }

    /// Pays for one call that may split a mapping, if the process has mappings to spare.
    pub fn may_split(&self) -> bool {
        self.splits.spend(&self.os)
    }

    /// Counts `pages` as warm, purging idle ones if the limit has no room. Says whether it could.
    pub fn charge(&self, pages: usize) -> bool {
        while let Err(over) = self.resident.charge(pages, self.limit.get()) {
            if self.purge_idle(over) == 0 {
                return false;
            }
        }
        self.demand.note_growth(self.resident.get());
        true
    }

    /// Makes pages free. They stay warm unless the heap is over its limit.
    pub fn release(&self, claim: Claim) {
        if self.is_over_limit() {
            self.purge(&claim);
        }
        self.map.release(claim);
    }

    /// Records that the caller's `run` reads as zeros, and says how many of its pages were warm.
    pub fn set_cold(&self, run: Run) -> usize {
        let cooled = self.map.set_cold(run);
        self.debt.cancel_cold(run, &self.map);
        self.resident.settle(0, cooled);
        cooled
    }

    /// Purges the whole kernel pages of `claim`, and says how many pages turned cold.
    pub fn purge(&self, claim: &Claim) -> usize {
        let run = claim.run().inner(self.kernel_page());
        if self.is_pinned() || self.map.cold_pages(run) == run.len() {
            return 0;
        }
        // The kernel would keep all of a huge page that is purged in part, and fill it up again. Any
        // that is all warm may be one, since the program can ask for them too.
        for piece in run.cut(HUGE_PAGE).filter(|piece| piece.len() < HUGE_PAGE) {
            let whole = piece.outer(HUGE_PAGE);
            if self.map.huge_page(piece.start).backing() == Backing::Huge
                || self.map.cold_pages(whole) == 0
            {
                self.advise_small(whole);
                self.os.split(piece.extent());
            }
        }
        // SAFETY: the run is claimed.
        if !unsafe { self.os.purge(run.extent()) } {
            self.has_failed.store(true, Relaxed);
            return 0;
        }
        let cooled = self.set_cold(run);
        self.purges.note(cooled);
        cooled
    }

    /// The pages of `run` that the kernel says have this `presence`. They need not be the caller's.
    pub fn count_pages(&self, run: Run, presence: Presence) -> usize {
        let mut count = 0;
        self.os.scan(run.extent(), |_, found| count += usize::from(found == presence));
        count
    }

    /// Whether all of `run` is known to be untouched.
    pub fn is_absent(&self, run: Run) -> bool {
        self.count_pages(run, Presence::Absent) == run.len()
    }

    /// The pages that are picked from among the free and warm ones.
    pub fn count_idle(&self, pick: impl Fn(Word<'_>) -> Bits + Copy) -> usize {
        self.map.idle_groups().map(|group| self.map.count(group, pick)).sum()
    }

    /// Purges about `most` of the warm pages that are free, and says how many.
    pub fn purge_idle(&self, most: usize) -> usize {
        self.purge_picked(most, |word| word.free(Kind::Warm))
    }

    /// The same for those that are picked. It keeps at most one group from other threads at a time.
    pub fn purge_picked(&self, most: usize, pick: impl Fn(Word<'_>) -> Bits + Copy) -> usize {
        // Threads that purge at once would all go for the same run, again and again. So one that loses a run
        // leaves that group to the winner, and comes back only if the others did not have enough.
        let (mut cooled, has_left_any) = self.purge_groups(most, pick, false);
        if has_left_any {
            cooled += self.purge_groups(most.saturating_sub(cooled), pick, true).0;
        }
        cooled
    }

    /// One pass over the groups. Unless it `insists`, it leaves those in which it loses a run. Returns the
    /// pages that it has purged, and whether it left any group.
    fn purge_groups(
        &self,
        most: usize,
        pick: impl Fn(Word<'_>) -> Bits + Copy,
        insists: bool,
    ) -> (usize, bool) {
        let (mut cooled, mut has_left_any, mut groups) = (0, false, self.map.idle_groups());
        while cooled < most
            && !self.is_pinned()
            && let Some(mut rest) = groups.next()
        {
            while cooled < most
                && let Some(found) = self.map.select(rest, pick).next()
            {
                // Ending on a huge page's edge saves breaking it up.
                let end = found.end.min(found.first(most - cooled).end.ceil(HUGE_PAGE));
                let run = self.whole_kernel_pages(Run { end, ..found });
                if !run.is_empty() {
                    let Some(claim) = self.map.claim(run) else {
                        if insists {
                            continue;
                        }
                        has_left_any = true;
                        break;
                    };
                    cooled += self.purge(&claim);
                    self.map.release(claim);
                }
                rest.start = end;
            }
        }
        (cooled, has_left_any)
    }

    /// `run` with each end moved to the edge of a kernel page: outwards if those pages are free.
    fn whole_kernel_pages(&self, run: Run) -> Run {
        let (outer, inner) = (run.outer(self.kernel_page()), run.inner(self.kernel_page()));
        let is_free = |page: Run| {
            let pages = page.outer(self.kernel_page());
            self.map.free_prefix(pages, Kind::Any) == pages
        };
        let start = if is_free(run.first(1)) { outer.start } else { inner.start };
        let last = run.skip(run.len() - 1);
        Run::between(
            start,
            if is_free(last) { outer.end } else { run.end.floor(self.kernel_page()) },
        )
    }

    /// Asks for `backing` at `huge_pages` if the process has mappings to spare, and says whether the kernel
    /// agreed.
    pub fn try_advise(&self, huge_pages: Run, backing: Backing) -> bool {
        self.may_split() && self.advise(huge_pages, backing)
    }

    /// Asks for small pages. That may not be refused for want of mappings, so where they are scarce it
    /// takes in the neighbours that are huge. That splits nothing, so it cannot disturb a move of those.
    pub fn advise_small(&self, mut huge_pages: Run) {
        let is_huge = |page| self.map.is_huge(page);
        if is_huge(huge_pages.start) && !self.may_split() {
            while is_huge(Page(huge_pages.start.0 - HUGE_PAGE)) {
                huge_pages.start.0 -= HUGE_PAGE;
            }
            while is_huge(huge_pages.end) {
                huge_pages.end.0 += HUGE_PAGE;
            }
        }
        self.advise(huge_pages, Backing::Small);
    }

    fn advise(&self, huge_pages: Run, backing: Backing) -> bool {
        let advised = self.os.advise(huge_pages.extent(), backing);
        let changed =
            self.map.huge_pages(huge_pages).filter(|page| advised && page.backing() != backing);
        changed.for_each(|page| page.set_backing(backing));
        advised
    }

    /// Advises and records the caller's `huge_pages`, which have just been mapped.
    pub fn adopt(&self, huge_pages: Run) {
        self.os.advise(huge_pages.extent(), Backing::Small);
        self.map.occupy(huge_pages);
    }

    /// Makes the huge pages of `claim` one cold mapping, and releases them.
    pub fn remap(&self, claim: Claim) {
        let run = claim.run();
        // SAFETY: the pages are claimed. A purge fails on locked pages, which must stay locked.
        if !self.is_pinned() && unsafe { self.os.purge(run.extent()) } {
            // SAFETY: as above.
            if !unsafe { self.os.remap(run.extent()) } {
                return self.abandon(claim);
            }
            self.set_cold(run);
            self.adopt(run);
            self.splits.note_merge();
        }
        self.map.release(claim);
    }

    /// Forgets huge pages that are to be unmapped, or that a failed call may have unmapped. Another
    /// thread's `mmap` may land there, so they are only used again if the kernel maps them anew.
    pub fn abandon(&self, claim: Claim) {
        let run = claim.into_run();
        self.set_cold(run);
        self.map.vacate(run);
    }
}
