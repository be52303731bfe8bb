//! Finds the lowest run of free pages that fits a request.

use core::ops::ControlFlow::{self, Break, Continue};

use super::bits::Kind;
use super::map::{PageMap, Region, Zone};
use super::run::{Claim, Page, Run};
use super::summary::Summary;
use crate::heap::geometry::{GROUP, REGION};

/// The shape of a run that is wanted.
#[derive(Clone, Copy, Debug)]
pub struct Want {
    /// The fewest pages that will do.
    pub pages: usize,
    /// The most to take if they are there, in multiples of `pages`.
    pub most: usize,
    /// The run starts `phase` pages after a multiple of `align`, a power of two.
    pub align: usize,
    pub phase: usize,
    pub zone: Zone,
}

impl Want {
    pub fn exactly(pages: usize, align: usize, zone: Zone) -> Self {
        Self { pages, most: pages, align, phase: 0, zone }
    }

    /// The same shape in the other zone.
    pub fn elsewhere(self) -> Self {
        Self { zone: self.zone.other(), ..self }
    }

    /// The first such run that starts at or after `page`.
    #[inline]
    pub fn first_from(self, page: Page) -> Run {
        Run::new(page + (self.phase.wrapping_sub(page.0) & (self.align - 1)), self.pages)
    }

    /// The first such run inside `run`.
    #[inline]
    pub fn place(self, run: Run) -> Option<Run> {
        Some(self.first_from(run.start)).filter(|fit| fit.end <= run.end)
    }
}

/// One pass over the pool in address order. It breaks with the first fit.
struct Search {
    want: Want,
    kind: Kind,
    /// The run that the pass has last seen, which the next may continue.
    open: Run,
}

impl Search {
    #[inline]
    fn see(&mut self, run: Run) -> ControlFlow<Run> {
        if run.start != self.open.end {
            self.open.start = run.start;
        }
        self.open.end = run.end;
        self.want.place(self.open).map_or(Continue(()), Break)
    }

    /// Passes `part` on its summary alone, if that rules out a fit inside it, and says if it did.
    #[inline]
    fn skip(&mut self, part: Run, summary: Option<Summary>) -> ControlFlow<Run, bool> {
        let Some(summary) = summary.filter(|summary| summary.longest < self.want.pages) else {
            return Continue(false);
        };
        for edge in summary.edges(part) {
            if !edge.is_empty() {
                self.see(edge)?;
            }
        }
        Continue(true)
    }

    fn group(&mut self, region: &Region, group: Run) -> ControlFlow<Run> {
        if !self.skip(group, region.group(group).get(self.kind))? {
            for word in region.words(group) {
                word.runs(word.free(self.kind)).try_for_each(|run| self.see(run))?;
            }
            region.summarise_group(group, self.kind);
        }
        Continue(())
    }

    fn region(&mut self, region: &Region, used: Run) -> ControlFlow<Run> {
        let whole = used.outer(REGION);
        if !self.skip(whole, region.whole.get(self.kind))? {
            used.cut(GROUP).try_for_each(|group| self.group(region, group))?;
            region.summarise(whole, self.kind);
        }
        Continue(())
    }
}

impl PageMap {
    /// The lowest run that looks free, of this `kind` and shape.
    pub fn find(&self, want: Want, kind: Kind) -> Option<Run> {
        let mut search = Search { want, kind, open: Run::new(Page(0), 0) };
        let fit = self
            .regions_of(want.zone)
            .try_for_each(|(region, used)| search.region(region, used))
            .break_value()?;
        if want.most == want.pages {
            return Some(fit);
        }
        let more = self.free_prefix(Run::between(fit.end, fit.start + want.most), kind).len();
        Some(Run::new(fit.start, want.pages + more - more % want.pages))
    }

    /// Claims the lowest fit. A thread that loses one to another looks again, and never waits.
    pub fn claim_first(&self, want: Want, kind: Kind) -> Option<Claim> {
        loop {
            if let Some(claim) = self.claim(self.find(want, kind)?) {
                return Some(claim);
            }
        }
    }
}
