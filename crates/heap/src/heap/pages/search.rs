//! Finds the lowest run of free pages that fits a request.

use core::ops::ControlFlow::{self, Break, Continue};

use super::bits::Kind;
use super::map::{PageMap, Region, Zone};
use super::run::{Claim, Page, Run};
use super::seeker::Seeker;
use super::summary::Summary;
use crate::heap::geometry::{GROUP, REGION};
use crate::heap::tuning::CLAIM_SPREAD;

/// The shape of a run that is wanted.
#[derive(Clone, Copy)]
pub struct Want<'a> {
    /// The fewest pages that will do.
    pub pages: usize,
    /// The most to take if they are there, in multiples of `pages`.
    pub most: usize,
    /// The run starts `phase` pages after a multiple of `align`, a power of two.
    pub align: usize,
    pub phase: usize,
    pub zone: Zone,
    /// The thread that wants it, if that has a cache.
    pub seeker: Option<&'a Seeker>,
}

impl<'a> Want<'a> {
    pub fn exactly(pages: usize, align: usize, zone: Zone) -> Self {
        Self { pages, most: pages, align, phase: 0, zone, seeker: None }
    }

    pub fn by(self, seeker: Option<&'a Seeker>) -> Self {
        Self { seeker, ..self }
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
struct Search<'a> {
    want: Want<'a>,
    kind: Kind,
    /// No fit starts before this.
    from: Page,
    /// Whether it summarises the parts that it has read in vain.
    summarises: bool,
    /// The run that the pass has last seen, which the next may continue.
    open: Run,
}

impl Search<'_> {
    #[inline]
    fn see(&mut self, run: Run) -> ControlFlow<Run> {
        if run.start != self.open.end {
            self.open.start = run.start;
        }
        self.open.end = run.end;
        let usable = Run::between(self.open.start.max(self.from), self.open.end);
        self.want.place(usable).map_or(Continue(()), Break)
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

    /// Passes `group`, and says whether its summary was enough for that.
    fn group(&mut self, region: &Region, group: Run) -> ControlFlow<Run, bool> {
        if self.skip(group, region.group(group).get(self.kind))? {
            return Continue(true);
        }
        for word in region.words(group) {
            word.runs(word.free(self.kind)).try_for_each(|run| self.see(run))?;
        }
        if self.summarises {
            region.summarise_group(group, self.kind);
        }
        Continue(false)
    }

    fn region(&mut self, region: &Region, used: Run) -> ControlFlow<Run> {
        let whole = used.outer(REGION);
        if !self.skip(whole, region.whole.get(self.kind))? {
            let mut is_quiet = true;
            for group in used.cut(GROUP) {
                is_quiet &= self.group(region, group)?;
            }
            // Any change in the region would erase its summary, on a line that all threads read.
            if self.summarises && is_quiet {
                region.summarise(whole, self.kind);
            }
        }
        Continue(())
    }
}

impl PageMap {
    /// The lowest run that looks free, of this `kind` and shape.
    pub fn find(&self, want: Want<'_>, kind: Kind) -> Option<Run> {
        self.find_from(Page(0), want, kind)
    }

    fn find_from(&self, from: Page, want: Want<'_>, kind: Kind) -> Option<Run> {
        let summarises = want.seeker.is_none_or(Seeker::begin_search);
        let mut search = Search { want, kind, from, summarises, open: Run::EMPTY };
        let zone = self.bounds(want.zone);
        let fit = self
            .regions_within(Run::between(zone.start.max(from.floor(GROUP)), zone.end))
            .try_for_each(|(region, used)| search.region(region, used))
            .break_value()?;
        if want.most == want.pages {
            return Some(fit);
        }
        let more = self.free_prefix(Run::between(fit.end, fit.start + want.most), kind).len();
        Some(Run::new(fit.start, want.pages + more - more % want.pages))
    }

    /// Claims the lowest fit, or for a crowded [`Seeker`] one further on. A thread that loses a fit
    /// to another looks again, and never waits.
    pub fn claim_first(&self, want: Want<'_>, kind: Kind) -> Option<Claim> {
        let home = || want.seeker.filter(|_| kind == Kind::Warm)?.home(self.bounds(want.zone));
        let (mut from, mut spread) = (home(), 1);
        loop {
            let further = from.and_then(|from| self.find_from(from, want, kind));
            let fit = further.or_else(|| self.find(want, kind))?;
            if let Some(claim) = self.claim(fit) {
                return Some(claim);
            }
            if let Some(seeker) = want.seeker {
                seeker.note_loss(fit.start);
                // Cold pages are taken close together, or their huge pages would be half used.
                spread = CLAIM_SPREAD.min(4 * spread);
                from = home().or(Some(fit.end + seeker.pick(spread) * fit.len()));
            }
        }
    }
}
