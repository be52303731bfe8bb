//! Finding the memory for a block, from the cheapest source to the dearest.

use super::mark::LaneId;
use super::order::Price;
use super::pieces::{Run, Zone};
use super::state::State;
use super::tickets::PieceId;
use super::tuning::GROWTH_SCAN;
use super::visit::Visit;
use crate::storage::Error;

/// How hard a search tries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Ordinary,
    /// The device or the limit has refused to let the pool grow.
    Pressing,
}

impl Need {
    /// How many entries of a list to look at.
    pub fn scan(self) -> usize {
        if self == Self::Pressing { usize::MAX } else { GROWTH_SCAN }
    }
}

impl State {
    /// Takes the best single piece that `lane` can use as it is.
    #[inline]
    pub fn fit(&mut self, lane: LaneId, size: usize) -> Option<PieceId> {
        let best = match (self.pieces.fit(lane, size), self.pieces.fit(LaneId::DONE, size)) {
            (Some(own), Some(any)) if self.pieces[any].size < self.pieces[own].size => any,
            (own, any) => own.or(any)?,
        };
        Some(self.pieces.take_beside_elder(best, size, lane))
    }

    #[cold]
    pub fn search(&mut self, visit: Visit<'_>, size: usize, need: Need) -> Result<PieceId, Error> {
        self.pressed |= need == Need::Pressing;
        self.drain(visit.lane, true);
        if let Some(id) = self.fit(visit.lane, size) {
            return Ok(id);
        }
        self.gather(Some(visit.lane));
        if let Some(id) = self.fit(visit.lane, size) {
            return Ok(id);
        }
        self.pieces
            .prune_notable(need.scan(), |range| self.backing.units_in(range).next().is_some());
        let mut run = self.find_run(visit.lane, size, need);
        if run.is_none() && visit.may_ask_device && self.would_gain_from_device_event(visit.lane) {
            self.ask_after_device();
            if let Some(id) = self.fit(visit.lane, size) {
                return Ok(id);
            }
            run = self.find_run(visit.lane, size, need);
        }
        let first = match run {
            Some(run) => run.first,
            None => self.grow(visit, size, need)?,
        };
        let start = self.pieces[first].start;
        let range = start..start + size as u64;
        self.follow(visit, first, range.clone())?;
        Ok(self.pieces.take_range(first, range))
    }

    /// Whether an event on the device could free memory that `lane` cannot use now.
    fn would_gain_from_device_event(&self, lane: LaneId) -> bool {
        let is_stranded = |other| other != lane && self.order[other].awaits_device();
        // A peer's streams may be using the memory too, and this device's event says nothing of them.
        self.backing.peers().is_empty() && self.order.ids().any(is_stranded)
    }

    /// The most that `lane` may pay for memory. PyTorch makes no stream wait, and a program may depend
    /// on that.
    pub fn budget(&self, lane: LaneId) -> Price {
        let may_wait = self.may_wait && !self.order[lane].has_unseen_users;
        if may_wait { Price::Wait } else { Price::Nothing }
    }

    /// The smallest run that holds `size` bytes, among the cheapest.
    fn find_run(&self, lane: LaneId, size: usize, need: Need) -> Option<Run> {
        let most = need.scan();
        let prices = [Price::Nothing, Price::Wait].into_iter();
        prices.filter(|&price| price <= self.budget(lane)).find_map(|price| {
            let usable = |mark| self.order.price(lane, mark) <= price;
            let lone = self.pieces.runs_from(self.pieces.about_as_large(size, most), usable);
            let runs = self.pieces.runs(Zone::of(size), most, usable).chain(lone);
            runs.filter(|run| run.size >= size).min_by_key(|run| (run.size, run.start))
        })
    }

    /// Orders `visit`'s later work after the last use of `range`, whose pieces are free.
    pub fn follow(
        &mut self,
        visit: Visit<'_>,
        from: PieceId,
        range: core::ops::Range<u64>,
    ) -> Result<(), Error> {
        let pieces = self.pieces.overlapping(from, range);
        let mut marks: Vec<_> = pieces.filter_map(|id| self.pieces[id].mark()).collect();
        // Latest first: one wait then covers each lane.
        marks.sort_unstable_by_key(|mark| core::cmp::Reverse(mark.epoch));
        for mark in marks {
            self.order.follow(visit.lane, visit.stream, mark, &mut self.waits)?;
        }
        Ok(())
    }
}
