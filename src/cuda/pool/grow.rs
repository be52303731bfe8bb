//! Putting memory behind more addresses: idle memory from elsewhere first, then the device's.

use core::cmp::Reverse;
use core::ops::Range;
use std::sync::Arc;

use super::backing::{Backing, MapError};
use super::mark::{LaneId, Mark};
use super::order::Price;
use super::pieces::{Status, Zone};
use super::search::Need;
use super::state::State;
use super::tickets::PieceId;
use super::tuning::{
    HANDLE_MAX, HANDLES_PER_HEADROOM, HANDLES_PER_POOL, LOOP_MARGIN, PRESSED_DIVISOR,
    TOLERATED_WASTE,
};
use super::visit::Visit;
use crate::storage::{Error, OutOfMemory};

/// Where a block can go once a hole is filled.
struct Site {
    hole: PieceId,
    /// The piece at the start of `extent`. It keeps its number when what follows it merges with it.
    first: PieceId,
    /// How much of the hole, from its start.
    missing: usize,
    /// The hole with the free memory on either side, which must stay where it is.
    extent: Range<u64>,
}

fn len(range: &Range<u64>) -> usize {
    (range.end - range.start) as usize
}

impl State {
    /// Makes a run of `size` bytes that `visit` can use, and returns its first piece. After a failure, what
    /// was mapped is free.
    pub fn grow(&mut self, visit: Visit<'_>, size: usize, need: Need) -> Result<PieceId, Error> {
        if self.backing.range().is_none() {
            return self.add_segment(visit.lane, size, need);
        }
        self.unmap_vacated(need.scan());
        let site = self
            .site(visit.lane, size, need.scan())
            .or_else(|| self.site(visit.lane, size, usize::MAX));
        let mut site = site.ok_or_else(|| self.shortage(size))?;
        if need == Need::Ordinary && self.habit.is_looping() {
            let margin = (self.peak_taken / LOOP_MARGIN).min(HANDLE_MAX);
            let margin = margin.next_multiple_of(self.backing.granule);
            site.missing = self.pieces[site.hole].size.min(site.missing + margin);
        }
        let may_move = self.may_move(size, site.missing, need);
        let idle = if may_move { self.choose_idle(visit.lane, &site, need) } else { Vec::new() };
        let fresh = site.missing.saturating_sub(idle.iter().map(len).sum());
        let ledger = Arc::clone(&self.backing.ledger);
        let _growing =
            ledger.admit(fresh, self.backing.total).ok_or_else(|| self.shortage(size))?;
        let unit = self.handle_size();
        let sizes = (0..fresh).step_by(unit).map(|done| unit.min(fresh - done));
        let device = self.context.device();
        let handles = self.backing.create(sizes).map_err(|e| e.into_storage(device, size))?;

        let mut at = self.pieces[site.hole].start;
        for unit in idle {
            at += self.move_unit(visit, unit, at)? as u64;
        }
        for handle in handles {
            let size = handle.size();
            // SAFETY: `at` is in the site's hole, which has room for every unit that was chosen.
            let mapped = unsafe { self.backing.map_new(at, handle) };
            let mark = self.fresh_mark(visit.lane);
            self.fill(at, size, mapped, mark)?;
            at += size as u64;
        }
        Ok(site.first)
    }

    pub fn shortage(&self, size: usize) -> Error {
        OutOfMemory::new(self.context.device(), size).into()
    }

    /// Whether idle memory should supply the `missing` bytes of a request for `size`.
    fn may_move(&self, size: usize, missing: usize, need: Need) -> bool {
        let peak = self.peak_taken.max(self.taken + size);
        let is_wasteful = self.backing.reserved + missing > peak + peak / TOLERATED_WASTE;
        need == Need::Pressing || is_wasteful && !self.habit.is_looping()
    }

    fn handle_size(&self) -> usize {
        let Backing { granule, reserved, total, ref ledger, .. } = self.backing;
        let headroom = total.min(ledger.limit()).saturating_sub(ledger.resident());
        let most = (headroom / HANDLES_PER_HEADROOM).min(HANDLE_MAX);
        let size = (reserved / HANDLES_PER_POOL).min(most)
            / if self.pressed { PRESSED_DIVISOR } else { 1 };
        (size / granule).max(1) * granule
    }

    /// New memory goes on the shelf of the lane that asked, to merge with its neighbours there. A
    /// graph would keep it for life.
    fn fresh_mark(&mut self, lane: LaneId) -> Mark {
        if self.order[lane].is_graph() { Mark::DONE } else { self.order.mark(lane) }
    }

    /// The site that lacks the least, among the `most` latest holes.
    fn site(&self, lane: LaneId, size: usize, most: usize) -> Option<Site> {
        let usable = |mark| self.order.price(lane, mark) <= self.budget(lane);
        let sites = self.pieces.holes(Zone::of(size)).take(most).filter_map(|hole| {
            let piece = &self.pieces[hole];
            let before = self.pieces.reach(piece.before, |piece| piece.before, usable);
            let after = self.pieces.reach(piece.after, |piece| piece.after, usable);
            let missing = size.saturating_sub(before).next_multiple_of(self.backing.granule);
            let missing = missing.min(piece.size);
            let extent = piece.start - before as u64..piece.end() + after as u64;
            let first = self.pieces.start_of_run_before(hole, usable);
            (len(&extent) >= size).then_some(Site { hole, first, missing, extent })
        });
        sites.min_by_key(|site| (site.missing, site.extent.start))
    }

    /// Idle units that cover as much of what `site` lacks as they can.
    fn choose_idle(&self, lane: LaneId, site: &Site, need: Need) -> Vec<Range<u64>> {
        // A graph's memory stays at its addresses, even while the capture could reuse it.
        let price = |mark| match self.order[lane].is_graph() {
            true if self.order.is_done(mark) => Price::Nothing,
            true => Price::Impossible,
            false => self.order.price(lane, mark),
        };
        let mut idle = Vec::new();
        for zone in Zone::ALL {
            for run in self.pieces.runs(zone, need.scan(), |mark| price(mark) <= self.budget(lane))
            {
                for unit in self.backing.units_in(run.range()) {
                    let pieces = self.pieces.overlapping(run.first, unit.clone());
                    let dearest = pieces.filter_map(|id| self.pieces[id].mark()).map(price).max();
                    if !site.extent.contains(&unit.start) {
                        idle.push((dearest, run.size, unit));
                    }
                }
            }
        }
        // Short runs go first: they are the least likely to hold a block where they are.
        idle.sort_unstable_by_key(|(price, run, unit)| (*price, *run, Reverse(unit.start)));

        let (mut chosen, mut missing) = (Vec::new(), site.missing);
        let mut too_large = Vec::new();
        for (_, _, unit) in idle {
            if len(&unit) <= missing {
                missing -= len(&unit);
                chosen.push(unit);
            } else {
                too_large.push(unit);
            }
        }
        let room = self.pieces[site.hole].size - (site.missing - missing);
        let last = too_large.into_iter().filter(|unit| missing > 0 && len(unit) <= room);
        chosen.extend(last.min_by_key(len));
        chosen
    }

    /// Maps an idle unit at `to`, where a hole starts, and returns its size. Work may still be using
    /// the old addresses, so those stay mapped until it is done.
    fn move_unit(&mut self, visit: Visit<'_>, unit: Range<u64>, to: u64) -> Result<usize, Error> {
        let (first, size) = (self.free_piece_at(unit.start), len(&unit));
        self.follow(visit, first, unit.clone())?;
        let is_done = |id| self.pieces[id].mark().is_some_and(|mark| self.order.is_done(mark));
        let done = self.pieces.overlapping(first, unit.clone()).all(is_done);
        let mark = self.fresh_mark(visit.lane);
        // SAFETY: `to` is in the site's hole, which has room for every unit that was chosen.
        let mapped = unsafe { self.backing.map_again(unit.start, to) };
        if mapped.is_ok() {
            let old = self.pieces.take_range(first, unit);
            self.vacate(old, if done { Mark::DONE } else { mark });
            self.moves += 1;
        }
        self.fill(to, size, mapped, mark).map(|()| size)
    }

    /// The free piece that holds `address`.
    fn free_piece_at(&self, address: u64) -> PieceId {
        self.pieces.notable().find(|&id| self.pieces[id].holds(address)).expect("the unit is idle")
    }

    /// Enters the outcome of mapping `size` bytes at `start`, where a hole starts.
    fn fill(
        &mut self,
        start: u64,
        size: usize,
        mapped: Result<(), MapError>,
        mark: Mark,
    ) -> Result<(), Error> {
        let zone = if self.small_addresses.contains(&start) { Zone::Small } else { Zone::Large };
        let hole = self.pieces.holes(zone).find(|&id| self.pieces[id].start == start);
        let hole = hole.expect("a hole starts there");
        let Err(MapError { error, still_mapped }) = mapped else {
            self.pieces.take(hole, size);
            self.pieces.put(hole, Status::Free(mark));
            return Ok(());
        };
        if still_mapped {
            self.pieces.take(hole, size);
            self.vacate(hole, Mark::DONE);
        }
        Err(error.into_storage(self.context.device(), size))
    }

    fn vacate(&mut self, id: PieceId, mark: Mark) {
        self.pieces.put(id, Status::Vacated(mark));
        self.vacated.push_back(id);
    }

    /// Grows a pool that has no range. The driver's pool does the moving, of what it is given back.
    fn add_segment(&mut self, lane: LaneId, size: usize, need: Need) -> Result<PieceId, Error> {
        if self.may_move(size, size, need) {
            self.gather(Some(lane));
            let _ = self.order.fence_own(lane);
            self.poll(lane);
            self.release_idle();
        }
        let (whole, device) = (size.next_multiple_of(self.backing.granule), self.context.device());
        let ledger = Arc::clone(&self.backing.ledger);
        let _growing =
            ledger.admit(whole, self.backing.total).ok_or_else(|| self.shortage(size))?;
        let start = self.backing.add_segment(whole).map_err(|e| e.into_storage(device, size))?;
        Ok(self.pieces.add(Zone::of(size), start, whole, Status::Free(Mark::DONE)))
    }
}
