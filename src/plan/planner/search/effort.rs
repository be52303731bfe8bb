//! The work on one part: rounds, in which several searchers run side by side.

use std::sync::atomic::AtomicBool;

use rayon::prelude::*;

use super::parts::Part;
use super::reorder::Reorder;
use super::restarts::Restarts;
use crate::plan::planner::meter::Meter;
use crate::plan::planner::shapes::{Packing, Shapes};

/// One searcher of this many reorders even where descents can run. There are at least this many,
/// taking turns if the threads are fewer.
const TEAM: usize = 4;

/// Each searcher needs a few hundred bytes for a piece, so a huge part gets fewer of them.
const MOST_PIECES_AT_ONCE: usize = 4_000_000;

/// Steps for each searcher in the first round on a part. They double, so easy parts cost little.
const FIRST_ROUND_WORK: u64 = 1 << 12;

/// Steps in the longest round. Shorter ones would leave threads waiting at the end of each.
const LONGEST_ROUND_WORK: u64 = 1 << 23;

/// What a searcher is after: a height from `goal` up to, but not including, `best`.
pub struct Aim {
    /// Nothing lower is needed, or possible. A searcher raises it when it has a proof.
    pub goal: u64,
    best: u64,
    found: Option<Packing>,
}

impl Aim {
    pub fn best(&self) -> u64 {
        self.best
    }

    pub fn offer(&mut self, packing: Packing) {
        if packing.height < self.best {
            self.best = packing.height;
            self.found = Some(packing);
        }
    }
}

/// Descends if it is one that does, while that can help. Otherwise it reorders.
struct Searcher {
    restarts: Option<Restarts>,
    reorder: Reorder,
}

impl Searcher {
    fn new(shapes: &Shapes, number: usize) -> Self {
        let restarts = Restarts::new(shapes, number as u64);
        Self {
            restarts: restarts.filter(|_| !number.is_multiple_of(TEAM)),
            reorder: Reorder::new(number as u64),
        }
    }

    fn search(&mut self, shapes: &Shapes, mut aim: Aim, work: u64, stop: &AtomicBool) -> Aim {
        // An attempt is never cut short at the end of a round, or a long one would never end.
        let meter = &mut Meter::new(u64::MAX).or_until(stop);
        while aim.goal < aim.best && meter.spent() < work && meter.go_on().is_some() {
            match self.restarts.as_mut().filter(|restarts| restarts.can_improve(&aim)) {
                Some(restarts) => restarts.attempt(shapes, &mut aim, meter),
                None => self.reorder.attempt(shapes, &mut aim, meter),
            }
        }
        aim
    }
}

pub struct Effort {
    pub part: Part,
    /// Made for the first round, and dropped after the last.
    searchers: Vec<Searcher>,
    round_work: u64,
}

impl Effort {
    pub fn new(part: Part) -> Self {
        Self { part, searchers: Vec::new(), round_work: FIRST_ROUND_WORK }
    }

    /// Lowers the part towards `bound`, or raises that if the part is proved not to reach it.
    ///
    /// Every searcher does the same work. They share what they found only afterwards, in order,
    /// so the result does not depend on which was faster.
    pub fn round(&mut self, bound: &mut u64, stop: &AtomicBool) {
        let Part { shapes, packing, base, .. } = &mut self.part;
        if self.searchers.is_empty() {
            let affordable = MOST_PIECES_AT_ONCE.div_ceil(shapes.pieces.len());
            let count = rayon::current_num_threads().max(TEAM).min(affordable);
            self.searchers = (0..count).map(|number| Searcher::new(shapes, number)).collect();
        }
        let (goal, work) = (bound.saturating_sub(*base), self.round_work);
        let aim = || Aim { goal, best: packing.height, found: None };
        let searchers = self.searchers.par_iter_mut().with_max_len(1);
        let aims: Vec<_> = searchers.map(|one| one.search(shapes, aim(), work, stop)).collect();
        for aim in aims {
            *bound = (*bound).max(*base + aim.goal);
            if let Some(found) = aim.found.filter(|found| found.height < packing.height) {
                *packing = found;
            }
        }
        self.round_work = LONGEST_ROUND_WORK.min(2 * work);
        if self.part.top() <= *bound {
            self.searchers = Vec::new();
        }
    }
}
