//! What the device's lock guards, and the search for a block.

use std::collections::HashMap;
use std::sync::Arc;

use super::backing::Backing;
use super::habit::Habit;
use super::lane::Kind;
use super::mark::{LaneId, Mark};
use super::order::{Order, Price};
use super::pieces::{Pieces, Run, Status, Zone};
use super::raw::Raw;
use super::tickets::{PieceId, Tickets};
use super::tuning::IDLE_LANES;
use super::users::{Holds, User};
use super::visit::Visit;
use crate::cuda::driver::Context;
use crate::storage::Error;

/// How hard a search tries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    Ordinary,
    /// The device or the limit has refused to let the pool grow.
    Pressing,
}

#[derive(Debug)]
pub struct State {
    pub context: Context,
    pub tickets: Arc<Tickets>,
    pub pieces: Pieces,
    pub order: Order,
    pub backing: Backing,
    /// The streams of each block that has more than one of the pool's own.
    pub records: HashMap<PieceId, Vec<User>>,
    pub holds: Holds,
    /// The blocks that are freed by pointer, with their streams.
    pub raw: HashMap<u64, Raw>,
    pub vacated: Vec<PieceId>,
    pub habit: Habit,
    /// Whether the pool has ever been refused memory.
    pub pressed: bool,
    /// The other devices whose streams have used the pool.
    pub strangers: Vec<Context>,
    /// How many lanes may be open before the finished ones are looked for.
    sweep_at: usize,
    pub limit: usize,
    pub may_wait: bool,
    /// The bytes in blocks, live or cached.
    pub taken: usize,
    births: u64,
    pub peak_taken: usize,
    pub waits: u64,
    pub moves: u64,
}

/// `size`, if a block of that size is large.
#[inline]
fn large(size: usize) -> usize {
    if Zone::of(size) == Zone::Large { size } else { 0 }
}

impl State {
    pub fn new(context: Context, tickets: Arc<Tickets>) -> Result<Self, Error> {
        let (backing, mut pieces) = (Backing::new(context)?, Pieces::default());
        if let Some(range) = backing.range() {
            let all = (range.end - range.start) as usize;
            let small = backing.total.next_multiple_of(backing.granule).min(all / 2);
            pieces.add(Zone::Small, range.start, small, Status::Hole);
            pieces.add(Zone::Large, range.start + small as u64, all - small, Status::Hole);
        }
        Ok(Self {
            context,
            tickets,
            pieces,
            order: Order::default(),
            backing,
            records: HashMap::new(),
            holds: Holds::default(),
            raw: HashMap::new(),
            vacated: Vec::new(),
            habit: Habit::default(),
            pressed: false,
            strangers: Vec::new(),
            sweep_at: IDLE_LANES,
            limit: usize::MAX,
            may_wait: true,
            taken: 0,
            births: 0,
            peak_taken: 0,
            waits: 0,
            moves: 0,
        })
    }

    /// A block of `size` bytes for `visit`'s work from now on.
    #[inline]
    pub fn allocate(
        &mut self,
        visit: Visit<'_>,
        size: usize,
        need: Need,
    ) -> Result<PieceId, Error> {
        // Large blocks merge first, which keeps the pool as tight as if it had no cache.
        if Zone::of(size) == Zone::Large {
            self.drain(visit.lane, false);
            self.habit.note(size, self.order[visit.lane].large);
        }
        let id = match self.fit(visit.lane, size) {
            Some(id) => id,
            None => self.search(visit, size, need)?,
        };
        self.births += 1;
        self.pieces[id].birth = (self.births, visit.lane);
        self.taken += size;
        self.peak_taken = self.peak_taken.max(self.taken);
        self.order[visit.lane].large += large(size);
        self.tickets.issue(id, self.pieces[id].start, size, visit.lane);
        Ok(id)
    }

    /// Frees a block, for reuse after `mark`.
    #[inline]
    pub fn release(&mut self, id: PieceId, mark: Mark) {
        let size = self.pieces[id].size;
        self.taken -= size;
        self.order[self.tickets.get(id).lane()].large -= large(size);
        self.pieces.put(id, Status::Free(mark));
    }

    /// Takes the best single piece that `lane` can use as it is.
    #[inline]
    fn fit(&mut self, lane: LaneId, size: usize) -> Option<PieceId> {
        let best = match (self.pieces.fit(lane, size), self.pieces.fit(LaneId::DONE, size)) {
            (Some(own), Some(any)) if self.pieces[any].size < self.pieces[own].size => any,
            (own, any) => own.or(any)?,
        };
        Some(self.pieces.take_beside_elder(best, size, lane))
    }

    #[cold]
    fn search(&mut self, visit: Visit<'_>, size: usize, need: Need) -> Result<PieceId, Error> {
        self.pressed |= need == Need::Pressing;
        self.drain(visit.lane, true);
        if let Some(id) = self.fit(visit.lane, size) {
            return Ok(id);
        }
        self.gather(Some(visit.lane));
        if let Some(id) = self.fit(visit.lane, size) {
            return Ok(id);
        }
        let run = match self.find_run(visit.lane, size) {
            Some(run) => run,
            None => {
                self.grow(visit, size, need)?;
                self.find_run(visit.lane, size).expect("the pool has grown to fit")
            }
        };
        let range = run.start..run.start + size as u64;
        self.follow(visit, run.first, range.clone())?;
        Ok(self.pieces.take_range(run.first, range))
    }

    /// The most that a lane may pay for memory.
    pub fn budget(&self) -> Price {
        if self.may_wait { Price::Wait } else { Price::Nothing }
    }

    /// The smallest run that holds `size` bytes, among the cheapest.
    fn find_run(&self, lane: LaneId, size: usize) -> Option<Run> {
        let prices = [Price::Nothing, Price::Wait].into_iter();
        prices.filter(|&price| price <= self.budget()).find_map(|price| {
            let runs =
                self.pieces.runs(Zone::of(size), |mark| self.order.price(lane, mark) <= price);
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

    /// Frees the blocks in `lane`'s cache: all, or just the large ones.
    #[inline]
    pub fn drain(&mut self, lane: LaneId, all: bool) {
        let Self { order, pieces, tickets, taken, .. } = self;
        let Kind::Own(queue) = &order[lane].kind else {
            return;
        };
        let (mark, mut freed, mut freed_large) = (Mark { lane, epoch: order[lane].epoch }, 0, 0);
        let release = |id| {
            freed += pieces[id].size;
            freed_large += large(pieces[id].size);
            pieces.put(id, Status::Free(mark));
        };
        if all {
            queue.cache.drain(tickets, release);
        } else {
            queue.cache.drain_large(tickets, release);
        }
        if freed > 0 {
            *taken -= freed;
            order[lane].large -= freed_large;
            order.mark(lane);
        }
    }

    /// Empties the caches, records the events that are owed, and learns what has completed, for every
    /// lane but `except`. Memory whose event fails stays with its lane until the next time.
    pub fn gather(&mut self, except: Option<LaneId>) {
        for lane in self.order.ids().filter(|&lane| Some(lane) != except) {
            let finished = match &self.order[lane].kind {
                Kind::Own(queue) => queue.is_abandoned(),
                Kind::Foreign => lane != LaneId::UNKNOWN && self.order.open_lanes() > IDLE_LANES,
                Kind::Graph(life) => life.is_over(),
                Kind::Vacant => continue,
            };
            if finished || self.order[lane].queue().is_some_and(|q| !q.cache.seems_empty()) {
                self.drain(lane, true);
            }
            let _ = self.order.fence_own(lane);
            self.poll(lane);
            if finished && self.order[lane].is_idle() {
                self.order.close(lane);
            }
        }
        self.order.sweep_joints(self.pieces.free().filter_map(|id| self.pieces[id].mark()));
        if self.order.poll_joints() {
            self.settle(LaneId::JOINT);
        }
    }

    /// Closes finished lanes, if many have been opened since the last time.
    pub fn sweep(&mut self) {
        if self.order.open_lanes() > self.sweep_at {
            self.gather(None);
            self.sweep_at = IDLE_LANES.max(2 * self.order.open_lanes());
        }
    }

    pub fn poll(&mut self, lane: LaneId) {
        if self.order[lane].poll() {
            self.settle(lane);
        }
    }

    pub fn settle(&mut self, lane: LaneId) {
        self.pieces.settle(lane, |mark| self.order.is_done(mark));
    }
}
