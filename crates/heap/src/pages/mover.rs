//! Moves huge pages with `mremap`: idle ones under a new block, and a block's own to where it can grow.

use super::counters::Events;
use super::map::{Kind, SearchCursor};
use super::memory::Memory;
use super::prover::has_unproven;
use super::run::{Claim, Page, Run};
use crate::geometry::HUGE_PAGE;
use crate::os::{MoveError, Os, blank};
use crate::policy::tuning::{Allowance, MOVE_FAILURES, MOVERS, PURGE_SLACK};
use crate::sync::{AtomicUsize, Relaxed};

#[repr(align(64))]
pub struct Mover {
    failures: AtomicUsize,
    /// Threads that are moving idle pages now. Nobody waits on it.
    movers: AtomicUsize,
    moves: Events,
}
blank!(Mover { failures, movers, moves });

/// How far a transfer got.
struct Transfer {
    /// Pages moved, from the start.
    moved: usize,
    /// What stopped it, and the destination of the piece that failed.
    error: Option<(MoveError, Run)>,
}

impl Mover {
    pub fn is_enabled(&self, memory: &Memory<impl Os>) -> bool {
        self.failures.load(Relaxed) < MOVE_FAILURES && !memory.is_pinned()
    }

    pub fn set_enabled(&self, enabled: bool) {
        self.failures.store(if enabled { 0 } else { MOVE_FAILURES }, Relaxed);
    }

    pub fn moves(&self) -> &Events {
        &self.moves
    }

    /// For the child of a fork, to which the other threads did not come along.
    pub fn after_fork(&self) {
        self.movers.store(0, Relaxed);
    }

    /// Moves idle huge pages under the cold ones of `claim`, until the heap would be within `slack`.
    /// If a failure costs some of its pages, the rest are released and the result is `None`.
    pub fn move_idle_into(
        &self,
        memory: &Memory<impl Os>,
        claim: Claim,
        slack: Allowance,
        cursor: Option<&SearchCursor>,
    ) -> Option<Claim> {
        let is_crowded = self.movers.fetch_add(1, Relaxed) >= MOVERS;
        let cold = memory.map().cold_pages(claim.run());
        let excess = memory.footprint().excess(cold, if is_crowded { PURGE_SLACK } else { slack });
        let lost = self.fill_holes(memory, &claim, excess.next_multiple_of(HUGE_PAGE), cursor);
        self.movers.fetch_sub(1, Relaxed);
        let Some(lost) = lost else { return Some(claim) };
        release_but(memory, claim, lost);
        None
    }

    /// Moves up to `pages` into `claim`. Returns the part of it that a failure has cost, if any.
    fn fill_holes(
        &self,
        memory: &Memory<impl Os>,
        claim: &Claim,
        mut pages: usize,
        cursor: Option<&SearchCursor>,
    ) -> Option<Run> {
        let (map, mut rest) = (memory.map(), claim.run());
        while pages > 0 {
            let mut holes = map.select(rest, |word| word.cold()).map(|run| run.inner(HUGE_PAGE));
            let hole = holes.find(|hole| !hole.is_empty())?.first(pages);
            let source = map.claim_huge_pages(hole.len(), Kind::Warm, cursor)?;
            if map.cold_pages(source.run()) > 0 {
                // It was purged between the search and the claim.
                map.release(source);
                continue;
            }
            // SAFETY: both runs are claimed, and the hole holds nothing.
            let Transfer { moved, error } =
                unsafe { self.transfer(memory, source.run(), hole.start) };
            trade_warmth(memory, source.run().first(moved), hole.start);
            let (emptied, unmoved) = source.split_first(moved);
            map.release(emptied);
            match error {
                // The program split this huge page's mapping, so it could never move.
                Some((MoveError::Split, _)) => {
                    let (split, others) = unmoved.split_first(HUGE_PAGE);
                    map.release(others);
                    memory.remap(split);
                }
                _ => map.release(unmoved),
            }
            if let Some((error, piece)) = error {
                return (error == MoveError::Broken).then_some(piece);
            }
            rest.start = hole.start + moved;
            pages -= moved;
        }
        None
    }

    /// Moves the huge pages `from` to the cold ones that start at `to` in `claim`. After `None` they
    /// hold what they held, and the claim is released.
    ///
    /// # Safety
    ///
    /// The caller owns `from`.
    pub unsafe fn move_block(
        &self,
        memory: &Memory<impl Os>,
        from: Run,
        claim: Claim,
        to: Page,
    ) -> Option<Claim> {
        // SAFETY: the caller's contract, and the target holds nothing.
        let Transfer { moved, error } = unsafe { self.transfer(memory, from, to) };
        let Some((error, piece)) = error else {
            trade_warmth(memory, from, to);
            return Some(claim);
        };
        let arrived = Run::new(to, moved);
        // SAFETY: as above. It is copied back, because a move back could fail too.
        unsafe { memory.os().copy(arrived.extent(), from.start.addr()) };
        memory.resident().settle(memory.map().set_warm(arrived), 0);
        release_but(memory, claim, if error == MoveError::Broken { piece } else { Run::EMPTY });
        None
    }

    /// Moves the huge pages of `from` to `to`, one kernel mapping in each call, until one fails.
    ///
    /// # Safety
    ///
    /// The caller owns both runs, and needs none of the bytes at `to`.
    unsafe fn transfer(&self, memory: &Memory<impl Os>, from: Run, to: Page) -> Transfer {
        let (map, mut moved, mut stride) = (memory.map(), 0, from.len());
        while moved < from.len() {
            let source = from.skip(moved).first(stride);
            let target = Run::new(to + moved, source.len());
            if !map.unfollow(source) || !map.unfollow(target) || !memory.may_split() {
                return Transfer { moved, error: Some((MoveError::Refused, target)) };
            }
            // SAFETY: the caller's contract.
            match unsafe { memory.os().move_pages(source.extent(), target.start.addr()) } {
                Ok(()) => {
                    for (old, new) in map.huge_pages(source).zip(map.huge_pages(target)) {
                        new.set_backing(old.backing());
                    }
                    self.moves.note(source.len());
                    moved += source.len();
                    stride = 2 * source.len();
                }
                Err(MoveError::Split) if source.len() > HUGE_PAGE => {
                    stride = (source.len() / 2).next_multiple_of(HUGE_PAGE);
                }
                Err(error) => {
                    self.failures.fetch_add(usize::from(error != MoveError::Split), Relaxed);
                    return Transfer { moved, error: Some((error, target)) };
                }
            }
        }
        Transfer { moved, error: None }
    }
}

/// Records that the pages of `from` are now at `to`, with all that was known about them.
fn trade_warmth(memory: &Memory<impl Os>, from: Run, to: Page) {
    let map = memory.map();
    for source in from.cut(HUGE_PAGE) {
        let target = Run::new(to + (source.start - from.start), HUGE_PAGE);
        map.set_unproven(target, has_unproven(memory, source));
        memory.debt().transfer(source.start, target.start, map);
    }
    memory.resident().settle(map.set_warm(Run::new(to, from.len())), map.set_cold(from));
}

/// Releases `claim`, all but its `lost` huge pages.
fn release_but(memory: &Memory<impl Os>, claim: Claim, lost: Run) {
    let (before, lost, after) = claim.isolate(lost);
    memory.release(before);
    memory.abandon(lost);
    memory.release(after);
}
