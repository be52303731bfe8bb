//! Turns a claimed run into one that can be handed out: counted as warm, and zeroed if asked.
//!
//! Cold pages get their memory, in order of preference, from idle frames moved under them, from
//! huge faults, or from small ones.

use super::Pool;
use super::bits::Kind;
use super::budget::Charge;
use super::map::Zone;
use super::run::{Claim, Run};
use super::seeker::Seeker;
use crate::heap::geometry::FRAME;
use crate::heap::tuning::{Allowance, DENSITY_STRIDE, MOVE_SLACK, PURGE_SLACK};
use crate::os::{Backing, Extent, Os};

/// What a run must hold when it is handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    Anything,
    /// Zeros, in pages that will probably be written.
    Zeros,
    /// The same, among more than the CPU's cache holds.
    BulkZeros,
    /// Zeros, in pages that should cost nothing until they are written.
    SparseZeros,
}

/// Why a run could not be furnished. It is back in the pool.
pub(super) enum Setback {
    OverLimit,
    /// A failed move took some of its pages. Another run may do.
    PagesLost,
}

impl<O: Os> Pool<O> {
    pub(super) fn furnish(
        &self,
        claim: Claim,
        fill: Fill,
        zone: Zone,
        seeker: Option<&Seeker>,
    ) -> Result<Claim, Setback> {
        if fill == Fill::SparseZeros {
            self.cool(&claim);
        }
        if self.cold_pages(claim.run()) > 0 {
            return self.furnish_cold(claim, fill, zone, seeker);
        }
        if fill != Fill::Anything {
            // SAFETY: the run is claimed.
            unsafe { self.clear(claim.run().extent(), fill) };
        }
        Ok(claim)
    }

    /// Writes the zeros of `fill`.
    ///
    /// # Safety
    ///
    /// The caller owns `extent`.
    #[inline]
    pub unsafe fn clear(&self, extent: Extent, fill: Fill) {
        // SAFETY: the caller's contract.
        unsafe {
            if fill == Fill::BulkZeros {
                self.os.zero_in_bulk(extent)
            } else {
                self.os.zero(extent)
            }
        }
    }

    fn cold_pages(&self, run: Run) -> usize {
        self.map.count(run, |word| word.cold())
    }

    #[cold]
    fn furnish_cold(
        &self,
        mut claim: Claim,
        fill: Fill,
        zone: Zone,
        seeker: Option<&Seeker>,
    ) -> Result<Claim, Setback> {
        let run = claim.run();
        let backing = self.backing_for(run.len(), fill, zone);
        if fill != Fill::SparseZeros {
            let cold = self.cold_pages(run);
            let leap = self.budget.leap(run.len(), cold);
            let slack = if leap.is_some() { Allowance::NONE } else { MOVE_SLACK };
            let moves = self.should_move(cold + 2 * FRAME, slack, zone);
            if moves || backing == Backing::Huge {
                claim = self.widen(claim);
            }
            if moves {
                claim = self.move_idle_into(claim, slack, seeker)?;
            }
            if let Some(pages) = leap {
                self.purge_idle(pages);
            }
        }

        // The rest of a huge frame turns resident with the run, unless the limit has no room for it.
        let mut used = claim.run();
        if backing == Backing::Small
            || self.budget.resident() + self.cold_pages(used) > self.budget.limit()
        {
            used = run;
        }
        self.prepare_frames(used, backing);
        if self.map.frame(run.start).backing() == Backing::Small {
            used.start = run.start;
        }
        if self.map.frame(run.start + (run.len() - 1)).backing() == Backing::Small {
            used.end = run.end;
        }

        let cold = self.cold_pages(used);
        let Some(charge) = self.make_room(cold) else {
            // The cold pages stay cold after all, and a frame that is cold in part must not be huge.
            self.prepare_frames(used, Backing::Small);
            self.release(claim);
            return Err(Setback::OverLimit);
        };
        if fill != Fill::Anything {
            for dirty in self.map.select(run, |word| word.warm()) {
                // SAFETY: the run is claimed.
                unsafe { self.clear(dirty.extent(), fill) };
            }
        }
        // What the heap has just cleared would say nothing about the program.
        let untouched = match fill {
            Fill::Anything => Some(run),
            Fill::Zeros | Fill::BulkZeros => self.map.select(run, |word| word.cold()).next(),
            Fill::SparseZeros => {
                self.zeroed.note_sparse(run);
                None
            }
        };
        if let Some(run) = untouched {
            self.note_run(zone, run, cold, charge.passes(DENSITY_STRIDE));
        }
        self.map.set_warm(used);
        let (before, claim, after) = claim.isolate(run);
        self.map.release(before);
        self.map.release(after);
        Ok(claim)
    }

    /// Adds the rest of the frames at each end of `claim`, where those are all free and cold.
    fn widen(&self, mut claim: Claim) -> Claim {
        let (run, frames) = (claim.run(), claim.run().outer(FRAME));
        let rest_of_frame = |rest: Run| {
            let is_cold = !rest.is_empty() && self.cold_pages(rest.outer(FRAME)) == FRAME;
            if is_cold && self.map.free_prefix(rest, Kind::Any) == rest {
                self.map.claim(rest)
            } else {
                None
            }
        };
        if let Some(before) = rest_of_frame(Run::between(frames.start, run.start)) {
            claim = before.join(claim);
        }
        if let Some(after) = rest_of_frame(Run::between(run.end, frames.end)) {
            claim = claim.join(after);
        }
        claim
    }

    /// Charges for `pages` that are about to be faulted in, first giving up idle ones if the heap
    /// is bloated, near its cgroup's limit or at its own.
    pub(super) fn make_room(&self, pages: usize) -> Option<Charge> {
        if pages == 0 {
            return Some(Charge::default());
        }
        self.purge_idle(self.budget.excess(pages, PURGE_SLACK));
        let charge = loop {
            match self.budget.charge(pages) {
                Ok(charge) => break charge,
                Err(over) if self.purge_idle(over) > 0 => {}
                Err(_) => return None,
            }
        };
        self.spend_cgroup_credit(pages);
        Some(charge)
    }

    /// Counts the purged pages of a span that the caller holds as warm again, if the limit has room.
    #[cold]
    pub fn rewarm(&self, span: Run) -> bool {
        if self.make_room(self.cold_pages(span)).is_none() {
            return false;
        }
        self.prepare_frames(span, self.usual_backing(Zone::Spans));
        self.map.set_warm(span);
        true
    }

    /// Takes stock of the heap, which is about to grow by `pages`.
    pub fn review(&self, pages: usize) {
        self.budget.note_review(self.idle_pages(), pages);
    }
}
