//! Finds the lowest run of free pages that fits a request.

use core::ops::ControlFlow::{self, Break, Continue};

use super::cursor::SearchCursor;
use super::region::Region;
use super::summary::{Kind, Summary};
use crate::geometry::{GROUP, HUGE_PAGE, REGION};
use crate::pages::run::{Page, Run};

/// Spans and large blocks grow in address ranges of their own. A span that one small block keeps
/// alive would otherwise cut a long free run in two, and keep the huge page around it from moving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Large,
    Spans,
}

impl Zone {
    pub const ALL: [Self; 2] = [Self::Large, Self::Spans];

    pub fn other(self) -> Self {
        Self::ALL[1 - self as usize]
    }
}

/// The shape of a run that is wanted.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    /// The fewest pages that will do.
    pub pages: usize,
    /// The most to take if they are there, in multiples of `pages`.
    pub most: usize,
    /// The run starts `phase` pages after a multiple of `align`, a power of two.
    pub align: usize,
    pub phase: usize,
    pub zone: Zone,
    /// The cursor of the thread that asks, if that has a cache.
    pub cursor: Option<&'a SearchCursor>,
    /// Whether to read even the parts in which an aligned fit is unlikely.
    pub is_thorough: bool,
}

impl<'a> Request<'a> {
    pub fn exactly(pages: usize, align: usize, zone: Zone) -> Self {
        Self { pages, most: pages, align, phase: 0, zone, cursor: None, is_thorough: false }
    }

    /// From one huge page up to `most` pages of whole ones, in each zone.
    pub fn huge_pages(most: usize, cursor: Option<&'a SearchCursor>) -> [Self; 2] {
        Zone::ALL.map(|zone| Self { most, cursor, ..Self::exactly(HUGE_PAGE, HUGE_PAGE, zone) })
    }

    pub fn by(self, cursor: Option<&'a SearchCursor>) -> Self {
        Self { cursor, ..self }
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

/// One pass over the map in address order. It breaks with the first fit.
struct Search<'a> {
    request: Request<'a>,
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
        self.request.place(usable).map_or(Continue(()), Break)
    }

    /// Passes `part` on its summary alone, if that leaves no likely fit inside it, and says if it did.
    #[inline]
    fn skip(&mut self, part: Run, summary: Option<Summary>) -> ControlFlow<Run, bool> {
        // Aligned blocks leave gaps that are long enough for the next and cannot hold it. Reading
        // every such part would make each search cost as much as the heap is large.
        let Request { pages, align, is_thorough, .. } = self.request;
        let needed = if is_thorough { pages } else { pages.next_multiple_of(align) };
        let Some(summary) = summary.filter(|summary| summary.longest < needed) else {
            return Continue(false);
        };
        for edge in summary.edges(part) {
            if !edge.is_empty() {
                self.see(edge)?;
            }
        }
        Continue(true)
    }

    /// Passes `group`, and says whether it had a summary that was enough for that.
    fn group(&mut self, region: &Region, group: Run) -> ControlFlow<Run, bool> {
        if self.skip(group, region.group(group).get(self.kind))? {
            return Continue(true);
        }
        region.each_run(group, self.kind, |run| self.see(run))?;
        if self.summarises {
            region.summarise_group(group, self.kind);
        }
        Continue(false)
    }

    fn region(&mut self, region: &Region, used: Run) -> ControlFlow<Run> {
        let whole = used.outer(REGION);
        if !self.skip(whole, region.whole().get(self.kind))? {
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

/// The lowest run in `regions` that looks free, is of this `kind` and shape, and starts no earlier
/// than `from`.
#[inline]
pub(super) fn lowest_fit<'a>(
    mut regions: impl Iterator<Item = (&'a Region, Run)>,
    from: Page,
    request: Request<'_>,
    kind: Kind,
) -> Option<Run> {
    let summarises = request.cursor.is_none_or(SearchCursor::begin_search);
    let mut search = Search { request, kind, from, summarises, open: Run::EMPTY };
    regions.try_for_each(|(region, used)| search.region(region, used)).break_value()
}
