//! The squeaky wheel: pack in some order, move the pieces that ended too high forward, and repeat.

use fastrand::Rng;

use super::effort::Aim;
use crate::plan::planner::meter::Meter;
use crate::plan::planner::shapes::{Packing, Shapes};
use crate::plan::planner::{first_fit, skyline};

/// After this many attempts that bring nothing, it starts from a fresh order.
const PATIENCE: u32 = 20;

/// First fit is quadratic at worst, and a round waits for it. This is a second or two.
const FIRST_FIT_WORK: u64 = 1 << 27;

pub struct Reorder {
    rng: Rng,
    order: Vec<u32>,
    /// The packers take turns, an order each.
    by_first_fit: bool,
    first_fit_is_too_slow: bool,
    /// The lowest height since the last fresh order.
    lowest: u64,
    /// Attempts left in which to go lower.
    patience: u32,
    /// The most of its way to the front that a piece is moved at once.
    boldness: f64,
}

impl Reorder {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            order: Vec::new(),
            by_first_fit: seed.is_multiple_of(2),
            first_fit_is_too_slow: false,
            lowest: u64::MAX,
            patience: 0,
            boldness: 0.,
        }
    }

    pub fn attempt(&mut self, shapes: &Shapes, aim: &mut Aim, meter: &mut Meter) {
        if self.patience == 0 {
            let tilt = self.rng.f64();
            self.order = shapes.order_by(|piece| piece.bulk(tilt).to_bits());
            self.by_first_fit = !self.by_first_fit && !self.first_fit_is_too_slow;
            (self.lowest, self.patience, self.boldness) = (u64::MAX, PATIENCE, self.rng.f64());
        }
        meter.charge(self.order.len());
        let packing = if self.by_first_fit {
            meter.within(FIRST_FIT_WORK, |meter| first_fit::pack(shapes, &self.order, meter))
        } else {
            skyline::pack(shapes, &self.order, meter)
        };
        let Some(packing) = packing else {
            (self.patience, self.first_fit_is_too_slow) = (0, true);
            return;
        };
        self.patience = if packing.height < self.lowest { PATIENCE } else { self.patience - 1 };
        self.lowest = self.lowest.min(packing.height);
        self.promote(shapes, &packing, aim.goal);
        aim.offer(packing);
    }

    /// Moves forward the pieces above a line, drawn at random between the goal and the top.
    fn promote(&mut self, shapes: &Shapes, packing: &Packing, goal: u64) {
        let line = self.rng.u64(goal.min(packing.height)..=packing.height);
        let rank_anew = |(rank, &index): (u32, &u32)| {
            let height = shapes.pieces[index as usize].height;
            let stays = packing.offsets[index as usize].saturating_add(height) <= line;
            let kept = if stays { 1. } else { 1. - self.boldness * self.rng.f64() };
            ((f64::from(rank) * kept) as u32, stays, index)
        };
        let mut ranked: Vec<_> = (1..).zip(&self.order).map(rank_anew).collect();
        ranked.sort();
        self.order = ranked.into_iter().map(|(.., index)| index).collect();
    }
}
