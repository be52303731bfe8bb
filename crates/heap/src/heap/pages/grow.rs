//! Maps more addresses, each time directly behind the last if that is free.
//!
//! Nothing is reserved ahead, so the heap costs an address-space limit no more than it uses, and
//! each zone is still one range, in which any free neighbours join.

use core::mem;

use super::Pool;
use super::bits::Kind;
use super::map::{Entry, Zone};
use super::moving::idle_frames;
use super::run::{Claim, Page, Run};
use super::search::Want;
use crate::heap::geometry::{FRAME, PAGE, REGION};
use crate::heap::tuning::{ALWAYS_GRANTED, MAP_STEP, METADATA_ROOM};
use crate::os::Os;
use crate::sync::Relaxed;

impl<O: Os> Pool<O> {
    /// Whether one block of `pages` could be had at all, by the limit and by the kernel's policy.
    pub fn could_grant(&self, pages: usize) -> bool {
        pages <= self.budget.limit().min(Entry::MAX_PAGES)
            && (pages <= ALWAYS_GRANTED || self.os.grants(pages * PAGE))
    }

    /// Claims the lowest fit, mapping addresses until there is one.
    pub(super) fn claim_or_grow(&self, want: Want, kind: Kind) -> Option<Claim> {
        let mut may_surrender = true;
        loop {
            if let Some(claim) = self.map.claim_first(want, kind) {
                return Some(claim);
            }
            let frontier = self.frontier(want.zone);
            let spare =
                if kind == Kind::Any { self.map.free_before(frontier, want.pages) } else { 0 };
            let fit = want.first_from(Page(frontier.0 - spare));
            // Mapping all the way to a far alignment would cost metadata for every page of the gap.
            let is_near = Run::between(frontier, fit.start).len() <= want.pages.max(REGION);
            let missing = Run::between(frontier, fit.end).len().max(1);
            if is_near && self.extend(want.zone, missing) || self.start_area(want, frontier.0 == 0)
            {
                continue;
            }
            if let Some(claim) = self.map.claim_first(want.elsewhere(), kind) {
                return Some(claim);
            }
            let needed = want.phase + want.pages + want.align + METADATA_ROOM;
            if kind != Kind::Any || !mem::take(&mut may_surrender) || !self.surrender(needed) {
                return None;
            }
        }
    }

    /// Whether `run` looks free, after mapping its end if the heap stopped short of that.
    pub fn make_available(&self, run: Run) -> bool {
        let free = self.map.free_prefix(run, Kind::Any);
        free == run
            || free.end == self.frontier(Zone::Large)
                && self.extend(Zone::Large, run.end - free.end)
    }

    /// Unmaps `pages` of free frames, if there are so many, because the kernel will map no more.
    /// That makes room for metadata, or for a run that the scattered frames could not hold.
    #[cold]
    pub fn surrender(&self, mut pages: usize) -> bool {
        let free_runs = self
            .map
            .regions()
            .flat_map(|(_, used)| self.map.select(used, |word| word.free(Kind::Any)));
        if free_runs.map(|run| run.inner(FRAME).len()).sum::<usize>() < pages {
            return false;
        }
        while pages > 0 && self.may_split_mapping() {
            let mut wants = idle_frames(pages.next_multiple_of(FRAME), None);
            let Some(claim) = wants.find_map(|want| self.map.claim_first(want, Kind::Any)) else {
                break;
            };
            let frames = claim.run();
            pages = pages.saturating_sub(frames.len());
            // First, because once they are unmapped another thread may map them for the pool anew.
            self.abandon(claim);
            // SAFETY: the frames were claimed, and are now nobody's.
            unsafe { self.os.unmap(frames.extent()) };
        }
        pages == 0
    }

    fn frontier(&self, zone: Zone) -> Page {
        Page(self.frontiers[zone as usize].load(Relaxed))
    }

    /// The sizes to try for a mapping of at least `pages`: a full step, then no more than needed.
    fn steps(&self, pages: usize) -> impl Iterator<Item = usize> {
        let least = pages.next_multiple_of(FRAME);
        let step = MAP_STEP.of(self.budget.resident()).next_multiple_of(FRAME);
        (step > least).then_some(step).into_iter().chain([least])
    }

    /// Maps at least `pages` at the frontier of `zone`.
    fn extend(&self, zone: Zone, pages: usize) -> bool {
        let frontier = &self.frontiers[zone as usize];
        self.steps(pages).any(|pages| {
            // The frontier moves first, so that threads that grow at once get neighbouring ranges.
            let advance = |page| (page != 0).then_some(page + pages);
            let Ok(start) = frontier.fetch_update(Relaxed, Relaxed, advance) else {
                return false;
            };
            let run = Run::new(Page(start), pages);
            let added = self.os.map_at(run.extent()) && self.add(run, zone);
            if !added {
                self.retreat(zone, run, start);
            }
            added
        })
    }

    /// Maps room for `want` somewhere new, and grows its zone from there from now on.
    ///
    /// Of threads that race for a zone's `first` area, all but one go back to growing that one's.
    /// Areas lie far apart, and every search would have to cross the gaps.
    fn start_area(&self, want: Want, first: bool) -> bool {
        let frontier = &self.frontiers[want.zone as usize];
        self.steps(want.phase + want.pages).any(|pages| {
            let Some(addr) = self.os.map(pages * PAGE, want.align.max(FRAME) * PAGE) else {
                return false;
            };
            let run = Run::new(Page::containing(addr), pages);
            let replace = |old| (old == 0 || !first).then_some(run.end.0);
            let Ok(old) = frontier.fetch_update(Relaxed, Relaxed, replace) else {
                // SAFETY: nobody else knows of the mapping.
                unsafe { self.os.unmap(run.extent()) };
                return true;
            };
            let added = self.add(run, want.zone);
            if !added {
                self.retreat(want.zone, run, old);
            }
            added
        })
    }

    /// Moves the frontier back to `old` from behind `run`, unless another thread has moved it on.
    fn retreat(&self, zone: Zone, run: Run, old: usize) {
        let _ = self.frontiers[zone as usize].compare_exchange(run.end.0, old, Relaxed, Relaxed);
    }

    /// Gives the pool frames that have just been mapped, or unmaps them for want of metadata.
    fn add(&self, run: Run, zone: Zone) -> bool {
        if self.map.cover(run, zone, &self.os).is_none() {
            // SAFETY: nobody else knows of the mapping.
            unsafe { self.os.unmap(run.extent()) };
            return false;
        }
        self.adopt_frames(run, zone);
        // SAFETY: as above.
        self.map.release(unsafe { Claim::assume(run) });
        true
    }
}
