//! Moves frames: idle ones under a new block, and a block's own to where it has room to grow.

use super::Pool;
use super::bits::Kind;
use super::furnish::{Fill, Setback};
use super::map::Zone;
use super::run::{Claim, Page, Run};
use super::search::Want;
use super::seeker::Seeker;
use crate::heap::geometry::{FRAME, PAGE};
use crate::heap::tuning::{Allowance, MOVE_FAILURES, MOVE_SLACK, MOVERS, PURGE_SLACK};
use crate::os::{Extent, MoveError, Os, blank};
use crate::sync::{AtomicUsize, Relaxed};

#[repr(align(64))]
pub struct Moves {
    failures: AtomicUsize,
    /// Threads that are moving idle frames now. Nobody waits on it.
    movers: AtomicUsize,
}
blank!(Moves { failures, movers });

impl Moves {
    pub fn are_enabled(&self) -> bool {
        self.failures.load(Relaxed) < MOVE_FAILURES
    }

    pub fn disable(&self) {
        self.failures.store(MOVE_FAILURES, Relaxed);
    }

    /// For the child of a fork, to which the movers did not come along.
    pub fn forget_movers(&self) {
        self.movers.store(0, Relaxed);
    }
}

/// How far a transfer got.
struct Transfer {
    /// Pages moved, from the start.
    moved: usize,
    /// What stopped it, and the destination of the piece that failed.
    error: Option<(MoveError, Run)>,
}

/// Where to look for up to `most` pages of whole frames.
pub(super) fn idle_frames(most: usize, seeker: Option<&Seeker>) -> impl Iterator<Item = Want<'_>> {
    Zone::ALL.into_iter().map(move |zone| Want {
        most,
        seeker,
        ..Want::exactly(FRAME, FRAME, zone)
    })
}

impl<O: Os> Pool<O> {
    /// Whether `want` would make the heap larger than it needs to be, and no move can help.
    pub(super) fn is_short_of_frames(&self, want: Want<'_>) -> bool {
        let Want { most: pages, seeker, .. } = want;
        self.budget.excess(pages, MOVE_SLACK) > 0
            && !(self.should_move(pages, MOVE_SLACK, Zone::Spans)
                && idle_frames(FRAME, seeker).any(|want| self.map.find(want, Kind::Warm).is_some()))
    }

    /// Whether faulting in `pages` would make the heap larger than it needs to be.
    pub(super) fn should_move(&self, pages: usize, slack: Allowance, zone: Zone) -> bool {
        self.can_move()
            && !self.density(zone).verdict().is_sparse()
            && self.budget.excess(pages, slack) > 0
    }

    /// Moves idle frames under the cold frames of `claim`, until the heap would not be too large.
    pub(super) fn move_idle_into(
        &self,
        claim: Claim,
        slack: Allowance,
        seeker: Option<&Seeker>,
    ) -> Result<Claim, Setback> {
        let crowded = self.moves.movers.fetch_add(1, Relaxed) >= MOVERS;
        let cold = self.map.count(claim.run(), |word| word.cold());
        let excess = self.budget.excess(cold, if crowded { PURGE_SLACK } else { slack });
        let lost = self.fill_cold_frames(&claim, excess.next_multiple_of(FRAME), seeker);
        self.moves.movers.fetch_sub(1, Relaxed);
        let Some(lost) = lost else { return Ok(claim) };
        self.release_but(claim, lost);
        Err(Setback::PagesLost)
    }

    /// Moves up to `pages` into `claim`. Returns the part of it that a failure has cost, if any.
    fn fill_cold_frames(
        &self,
        claim: &Claim,
        mut pages: usize,
        seeker: Option<&Seeker>,
    ) -> Option<Run> {
        let mut rest = claim.run();
        while pages > 0 {
            let mut cold_frames =
                self.map.select(rest, |word| word.cold()).map(|run| run.inner(FRAME));
            let hole = cold_frames.find(|frames| !frames.is_empty())?.first(pages);
            let source = idle_frames(hole.len(), seeker)
                .find_map(|want| self.map.claim_first(want, Kind::Warm))?;
            if self.map.count(source.run(), |word| word.cold()) > 0 {
                // It was purged between the search and the claim.
                self.map.release(source);
                continue;
            }
            // SAFETY: both runs are claimed, and the hole holds nothing.
            let Transfer { moved, error } = unsafe { self.transfer(source.run(), hole.start) };
            self.trade_warmth(source.run().first(moved), hole.start);
            let (emptied, unmoved) = source.split_first(moved);
            self.map.release(emptied);
            match error {
                // The program split this frame's mapping, so it could never move.
                Some((MoveError::Split, _)) => {
                    let (frame, others) = unmoved.split_first(FRAME);
                    self.map.release(others);
                    self.remap(frame);
                }
                _ => self.map.release(unmoved),
            }
            if let Some((error, piece)) = error {
                return (error == MoveError::Broken).then_some(piece);
            }
            rest.start = hole.start + moved;
            pages -= moved;
        }
        None
    }

    /// Gives the block whose bytes are `data` a run of `pages` elsewhere, moving its whole frames
    /// and copying only the ends. It keeps its offset, and the alignment `align` in pages.
    ///
    /// The old run stays the caller's. After `None` it still holds the bytes.
    ///
    /// # Safety
    ///
    /// `data` lies in a run that the caller owns, and starts in its first page.
    pub unsafe fn relocate(&self, data: Extent, pages: usize, align: usize) -> Option<Claim> {
        let (start, frames) = (Page::containing(data.addr), Self::movable(data));
        let align = align.max(FRAME);
        let claim = self.claim_or_grow(
            Want { phase: start.0 % align, ..Want::exactly(pages, align, Zone::Large) },
            Kind::Cold,
        )?;
        let new_start = claim.run().start;
        let new_addr = |addr: usize| addr - start.addr() + new_start.addr();
        let target = Run::new(new_start + (frames.start - start), frames.len());

        // Whatever can fail cleanly comes before the bytes start to move.
        let (head, middle, tail) = claim.isolate(target);
        let claim = match (
            self.furnish(head, Fill::Anything, Zone::Large, None),
            self.furnish(tail, Fill::Anything, Zone::Large, None),
        ) {
            (Ok(head), Ok(tail)) => head.join(middle).join(tail),
            (head, tail) => {
                [head, Ok(middle), tail].into_iter().flatten().for_each(|part| self.release(part));
                return None;
            }
        };

        // SAFETY: both runs are this thread's, and the target holds nothing.
        let Transfer { moved, error } = unsafe { self.transfer(frames, target.start) };
        if let Some((error, piece)) = error {
            let arrived = target.first(moved);
            // SAFETY: as above. It is copied back, because a move back could fail too.
            unsafe { self.os.copy(arrived.extent(), frames.start.addr()) };
            self.budget.settle(self.map.set_warm(arrived), 0);
            self.release_but(claim, if error == MoveError::Broken { piece } else { Run::EMPTY });
            return None;
        }
        self.trade_warmth(frames, target.start);
        for (addr, end) in
            [(data.addr, frames.start.addr()), (frames.end.addr(), data.addr + data.len)]
        {
            // SAFETY: as above.
            unsafe { self.os.copy(Extent { addr, len: end - addr }, new_addr(addr)) };
        }
        Some(claim)
    }

    /// The whole frames within `data`.
    pub fn movable(data: Extent) -> Run {
        Run::between(Page(data.addr.div_ceil(PAGE)), Page::containing(data.addr + data.len))
            .inner(FRAME)
    }

    /// Moves the frames of `from` to `to`, one kernel mapping in each call, until one fails.
    ///
    /// # Safety
    ///
    /// The caller owns both runs, and needs none of the bytes at `to`.
    unsafe fn transfer(&self, from: Run, to: Page) -> Transfer {
        let (mut moved, mut stride) = (0, from.len());
        while moved < from.len() {
            let source = from.skip(moved).first(stride);
            let target = Run::new(to + moved, source.len());
            if !self.may_split_mapping() {
                return Transfer { moved, error: Some((MoveError::Refused, target)) };
            }
            // SAFETY: the caller's contract.
            match unsafe { self.os.move_pages(source.extent(), target.start.addr()) } {
                Ok(()) => {
                    for (old, new) in self.map.frames(source).zip(self.map.frames(target)) {
                        new.set_patched(old.backing());
                    }
                    moved += source.len();
                    stride = 2 * source.len();
                }
                Err(MoveError::Split) if source.len() > FRAME => {
                    stride = (source.len() / 2).next_multiple_of(FRAME)
                }
                Err(error) => {
                    self.moves.failures.fetch_add(usize::from(error != MoveError::Split), Relaxed);
                    return Transfer { moved, error: Some((error, target)) };
                }
            }
        }
        Transfer { moved, error: None }
    }

    /// Records that the pages of `from` are now at `to`.
    fn trade_warmth(&self, from: Run, to: Page) {
        self.budget.settle(self.map.set_warm(Run::new(to, from.len())), self.map.set_cold(from));
    }

    /// Releases `claim`, all but its `lost` frames.
    fn release_but(&self, claim: Claim, lost: Run) {
        let (before, lost, after) = claim.isolate(lost);
        self.release(before);
        self.abandon(lost);
        self.release(after);
    }
}
