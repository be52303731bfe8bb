//! Maps more addresses, each time directly behind the last if that is free.
//!
//! Nothing is reserved ahead, so the heap costs an address-space limit no more than it uses, and
//! each zone is still one range, in which any free neighbours join. Under such a limit it also unmaps
//! free frames, and fills those gaps first: new addresses would need new metadata, without end.

use core::mem;

use super::Pool;
use super::bits::Kind;
use super::map::{Entry, Zone};
use super::moving::idle_frames;
use super::run::{Claim, Page, Run, coalesce};
use super::search::Want;
use crate::heap::geometry::{FRAME, PAGE, REGION};
use crate::heap::tuning::{ALWAYS_GRANTED, CONFINED_IDLE_ONE_IN, MAP_STEP};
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
            if self.fill_gap(want) {
                continue;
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
            if kind != Kind::Any || !mem::take(&mut may_surrender) || !self.surrender(usize::MAX) {
                return None;
            }
        }
    }

    /// Whether `run` looks free, after mapping what the heap has not mapped of it.
    pub fn make_available(&self, run: Run) -> bool {
        loop {
            let rest = run.skip(self.map.free_prefix(run, Kind::Any).len());
            if rest.is_empty() {
                return true;
            }
            let grown = if rest.start == self.frontier(Zone::Large) {
                self.extend(Zone::Large, rest.len())
            } else {
                let gap = self.gaps(rest.outer(FRAME)).next().filter(|gap| gap.start == rest.start);
                gap.is_some_and(|gap| self.map_gap(gap, Zone::Large))
            };
            if !grown {
                return false;
            }
        }
    }

    /// Whether addresses are limited, and the heap has enough of them to be in the way.
    pub fn crowds_addresses(&self) -> bool {
        let share = self.ceilings.addresses().map(|limit| limit / CONFINED_IDLE_ONE_IN);
        share.is_some_and(|share| self.mapped.load(Relaxed) >= share)
    }

    /// Unmaps about `pages` of free frames, and says whether there were any. That makes room for
    /// metadata, for a run that the scattered frames could not hold, or for the program's own mappings.
    #[cold]
    pub fn surrender(&self, pages: usize) -> bool {
        let mut unmapped = 0;
        while unmapped < pages && !self.is_pinned() && self.os.allows_release() {
            let most = (pages - unmapped).min(REGION).next_multiple_of(FRAME);
            let claim =
                idle_frames(most, None).find_map(|want| self.map.claim_first(want, Kind::Any));
            let Some(claim) = claim else { break };
            if !self.may_split_mapping() {
                self.map.release(claim);
                break;
            }
            let frames = claim.run();
            unmapped += frames.len();
            // First, because once they are unmapped another thread may map them for the pool anew.
            self.abandon(claim);
            // SAFETY: the frames were claimed, and are now nobody's.
            unsafe { self.os.unmap(frames.extent()) };
        }
        unmapped > 0
    }

    /// The runs of vacated frames within `bounds`.
    fn gaps(&self, bounds: Run) -> impl Iterator<Item = Run> {
        let frames = self.map.regions_within(bounds).flat_map(|(_, run)| run.cut(FRAME));
        coalesce(frames.filter(|frame| self.map.frame(frame.start).is_vacated()))
    }

    /// Maps room for `want` in the lowest gap that has it.
    fn fill_gap(&self, want: Want) -> bool {
        self.vacated.load(Relaxed) >= want.pages
            && self.gaps(self.map.bounds(want.zone)).any(|gap| {
                want.place(gap).is_some_and(|fit| self.map_gap(fit.outer(FRAME), want.zone))
            })
    }

    /// Of threads that try the same gap, the kernel lets one have it.
    fn map_gap(&self, gap: Run, zone: Zone) -> bool {
        let added = self.os.map_at(gap.extent()) && self.add(gap, zone);
        if added {
            self.vacated.fetch_sub(gap.len(), Relaxed);
            self.mapped.fetch_add(gap.len(), Relaxed);
        }
        added
    }

    fn frontier(&self, zone: Zone) -> Page {
        Page(self.frontiers[zone as usize].load(Relaxed))
    }

    /// Has `map` try a full step, and then no more than `pages`.
    ///
    /// What is mapped and cold counts towards the step, from the moment that a thread decides on it.
    /// So threads that all find the heap full do not each add a step.
    fn map_step(&self, pages: usize, map: impl Fn(usize) -> bool) -> bool {
        self.look_at_addresses();
        let apart: usize = self.apart.blocks().map(Run::len).sum();
        let (least, resident) =
            (pages.next_multiple_of(FRAME), self.budget.resident().saturating_sub(apart));
        let step = |mapped: usize| {
            let ahead = MAP_STEP.of(resident).saturating_sub(mapped.saturating_sub(resident));
            least.max(ahead.next_multiple_of(FRAME))
        };
        let (Ok(before) | Err(before)) =
            self.mapped.fetch_update(Relaxed, Relaxed, |mapped| Some(mapped + step(mapped)));
        let step = step(before);
        let mut sizes = (step > least).then_some(step).into_iter().chain([least]);
        let added = sizes.find(|&pages| map(pages)).unwrap_or(0);
        if added < step {
            self.mapped.fetch_sub(step - added, Relaxed);
        }
        added > 0
    }

    /// Maps at least `pages` at the frontier of `zone`.
    fn extend(&self, zone: Zone, pages: usize) -> bool {
        let frontier = &self.frontiers[zone as usize];
        self.map_step(pages, |pages| {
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
        self.map_step(want.phase + want.pages, |pages| {
            let Some(addr) = self.os.map(pages * PAGE, want.align.max(FRAME) * PAGE) else {
                return false;
            };
            let run = Run::new(Page::containing(addr), pages);
            let replace = |old| (old == 0 || !first).then_some(run.end.0);
            let Ok(old) = frontier.fetch_update(Relaxed, Relaxed, replace) else {
                // SAFETY: nobody else knows of the mapping.
                unsafe { self.os.unmap(run.extent()) };
                self.mapped.fetch_sub(pages, Relaxed);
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
