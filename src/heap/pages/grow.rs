//! Maps more addresses, each time directly behind the last if that is free.
//!
//! Nothing is reserved ahead, so the heap costs an address-space limit no more than it uses, and
//! it is still one range in which any free neighbours join.

use super::Pool;
use super::bits::Kind;
use super::map::Entry;
use super::run::{Claim, Page, Run};
use super::search::Want;
use crate::heap::geometry::{FRAME, PAGE};
use crate::heap::tuning::{ALWAYS_GRANTED, MAP_STEP};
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
        loop {
            if let Some(claim) = self.map.claim_first(want, kind) {
                return Some(claim);
            }
            let frontier = self.frontier();
            let spare = if kind == Kind::Any {
                self.map.free_before(frontier, want.pages)
            } else {
                0
            };
            let fit = want.first_from(Page(frontier.0 - spare));
            if !self.extend(Run::between(frontier, fit.end).len().max(1)) {
                self.start_area(want)?;
            }
        }
    }

    /// Whether `run` looks free, after mapping its end if the heap stopped short of that.
    pub fn make_available(&self, run: Run) -> bool {
        let free = self.map.free_prefix(run, Kind::Any);
        free == run || free.end == self.frontier() && self.extend(run.end - free.end)
    }

    fn frontier(&self) -> Page {
        Page(self.frontier.load(Relaxed))
    }

    /// The sizes to try for a mapping of at least `pages`: a full step, then no more than needed.
    fn steps(&self, pages: usize) -> impl Iterator<Item = usize> {
        let least = pages.next_multiple_of(FRAME);
        let step = MAP_STEP.of(self.budget.resident()).next_multiple_of(FRAME);
        (step > least).then_some(step).into_iter().chain([least])
    }

    /// Maps at least `pages` at the frontier.
    fn extend(&self, pages: usize) -> bool {
        self.steps(pages).any(|pages| {
            // The frontier moves first, so that threads that grow at once get neighbouring ranges.
            let advance = |frontier| (frontier != 0).then_some(frontier + pages);
            let Ok(start) = self.frontier.fetch_update(Relaxed, Relaxed, advance) else {
                return false;
            };
            let run = Run::new(Page(start), pages);
            let added = self.os.map_at(run.extent()) && self.add(run);
            if !added {
                let _ = self
                    .frontier
                    .compare_exchange(run.end.0, start, Relaxed, Relaxed);
            }
            added
        })
    }

    /// Maps room for `want` somewhere new, and grows from there from now on.
    fn start_area(&self, want: Want) -> Option<()> {
        self.steps(want.phase + want.pages).find_map(|pages| {
            let addr = self.os.map(pages * PAGE, want.align.max(FRAME) * PAGE)?;
            let run = Run::new(Page::containing(addr), pages);
            self.add(run)
                .then(|| self.frontier.store(run.end.0, Relaxed))
        })
    }

    /// Gives the pool frames that have just been mapped, or unmaps them for want of metadata.
    fn add(&self, run: Run) -> bool {
        if self.map.cover(run, &self.os).is_none() {
            // SAFETY: nobody else knows of the mapping.
            unsafe { self.os.unmap(run.extent()) };
            return false;
        }
        self.adopt_frames(run);
        // SAFETY: as above.
        self.map.release(unsafe { Claim::assume(run) });
        true
    }
}
