//! Gives free pages back to the kernel.

use super::Pool;
use super::bits::{Kind, Word};
use super::map::Zone;
use super::run::{Claim, Run, coalesce};
use crate::heap::geometry::{Bits, FRAME, PAGE};
use crate::heap::tuning::PURGE_PIECE;
use crate::os::Os;
use crate::sync::Relaxed;

impl<O: Os> Pool<O> {
    /// Pages in a kernel page.
    pub(super) fn kernel_page(&self) -> usize {
        self.os.page_size() / PAGE
    }

    /// Purges the whole kernel pages of `claim`, and says how many pages turned cold.
    pub fn cool(&self, claim: &Claim) -> usize {
        let run = claim.run().inner(self.kernel_page());
        if self.map.count(run, |word| word.warm()) == 0 {
            return 0;
        }
        if !self.is_pinned() {
            self.shrink_edges(run);
        }
        // SAFETY: the run is claimed.
        if self.is_pinned() || !unsafe { self.os.purge(run.extent()) } {
            self.zeroed.note_failed_purge();
            return 0;
        }
        let cooled = self.map.set_cold(run);
        self.budget.settle(0, cooled);
        cooled
    }

    /// Purges about `most` of the warm pages that are free, and says how many.
    pub fn purge_idle(&self, most: usize) -> usize {
        self.purge(most, |word| word.free(Kind::Warm))
    }

    /// Purges the pages that have been free since the last call, and says how many.
    pub fn decay(&self) -> usize {
        let cooled = self.purge(usize::MAX, |word| word.free(Kind::Warm) & word.stale());
        self.map.mark_stale();
        cooled
    }

    fn purge(&self, most: usize, pick: impl Fn(Word<'_>) -> Bits + Copy) -> usize {
        if most == 0 || self.is_pinned() {
            return 0;
        }
        let mut cooled = 0;
        for (_, mut rest) in self.map.regions() {
            while cooled < most {
                let Some(found) = self.map.select(rest, pick).next() else {
                    break;
                };
                // Ending on a frame's edge saves breaking up a huge page.
                let enough = found.first((most - cooled).min(PURGE_PIECE)).end.ceil(FRAME);
                let run = self.whole_kernel_pages(Run { end: found.end.min(enough), ..found });
                if !run.is_empty() {
                    let Some(claim) = self.map.claim(run) else {
                        continue;
                    };
                    cooled += self.cool(&claim);
                    self.map.release(claim);
                }
                rest.start = found.end.min(enough);
            }
        }
        cooled
    }

    /// `run` with each end moved to the edge of a kernel page: outwards if those pages are free.
    fn whole_kernel_pages(&self, run: Run) -> Run {
        let unit = self.kernel_page();
        let is_free = |pages: Run| self.map.free_prefix(pages, Kind::Any) == pages;
        let start = if is_free(run.first(1).outer(unit)) {
            run.start.floor(unit)
        } else {
            run.start.ceil(unit)
        };
        let end = if is_free(run.skip(run.len() - 1).outer(unit)) {
            run.end.ceil(unit)
        } else {
            run.end.floor(unit)
        };
        Run::between(start, end)
    }

    /// Maps afresh over cold free frames that moves and advice have cut into many mappings.
    pub fn mend(&self) {
        for (_, used) in self.map.regions() {
            for frames in
                self.map.select(used, |word| word.free(Kind::Cold)).map(|run| run.inner(FRAME))
            {
                if self.map.frames(frames).any(|frame| frame.is_patched())
                    && let Some(claim) = self.map.claim(frames)
                {
                    self.remap(claim);
                    self.advice.note_mended();
                }
            }
        }
    }

    /// Makes the frames of `claim` one cold mapping, and releases them.
    pub(super) fn remap(&self, claim: Claim) {
        let frames = claim.run();
        // SAFETY: the frames are claimed. A purge fails on locked pages, which must stay locked.
        if !self.is_pinned() && unsafe { self.os.purge(frames.extent()) } {
            // SAFETY: as above.
            if !unsafe { self.os.remap(frames.extent()) } {
                return self.abandon(claim);
            }
            self.budget.settle(0, self.map.set_cold(frames));
            self.adopt_frames(frames, Zone::Large);
        }
        self.map.release(claim);
    }

    /// Maps free pages again that the child of a fork has not inherited, because a library had marked
    /// them `MADV_DONTFORK` and had yet to undo that.
    pub fn restore_after_fork(&self) {
        for (_, used) in self.map.regions() {
            let mapped = used.cut(FRAME).filter(|frame| self.map.frame(frame.start).is_mapped());
            let has_hole = |run: &Run| !run.is_empty() && !self.os.is_mapped(run.extent());
            let free = coalesce(mapped)
                .filter(has_hole)
                .flat_map(|run| self.map.select(run, |word| word.free(Kind::Any)));
            for run in free.map(|run| run.inner(self.kernel_page())).filter(has_hole) {
                let Some(claim) = self.map.claim(run) else { continue };
                // SAFETY: the run is claimed. After a failure the claim lapses, and nobody has it.
                if unsafe { self.os.remap(run.extent()) } {
                    self.budget.settle(0, self.map.set_cold(run));
                    self.map.release(claim);
                }
            }
        }
    }

    /// Forgets frames that are unmapped, or that a failed call may have unmapped. Another thread's
    /// `mmap` may land there, so they are only ever used again if the kernel maps them anew.
    pub(super) fn abandon(&self, claim: Claim) {
        let frames = claim.into_run();
        self.budget.settle(0, self.map.set_cold(frames));
        self.map.frames(frames).for_each(|frame| frame.set_vacated());
        self.mapped.fetch_sub(frames.len(), Relaxed);
        self.vacated.fetch_add(frames.len(), Relaxed);
    }
}
