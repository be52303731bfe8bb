//! Many short descents, each with its own capacity and preferences.
//!
//! A descent that goes wrong early can take for ever to find out, while another would be quick.
//! What carries over is which sections overflowed, so that the next one settles those first.

use fastrand::Rng;

use super::descent::{Descent, Verdict};
use super::effort::Aim;
use super::outlook::Outlook;
use crate::plan::planner::meter::Meter;
use crate::plan::planner::shapes::Shapes;

/// Each step of a descent looks at all that is left, so with more pieces it would not end in time.
const MOST_PIECES: usize = 2000;

/// Dead ends for the shortest descents. A quarter get twice as many, and so on without limit, so
/// that a proof of any length is found in the end.
const FEWEST_DEAD_ENDS: u64 = 100;

/// What is left of the blame at the next descent: it remembers about ten.
const BLAME_KEPT: f32 = 0.9;

/// How far chance moves the logarithm of a piece's size. Large pieces still tend to go first.
const APPEAL_NOISE: f64 = 0.5;

pub struct Restarts {
    rng: Rng,
    count: u64,
    blame: Vec<f32>,
    /// No descent can do better. Only chains, which they take as rectangles, put it over the goal.
    least: u64,
}

impl Restarts {
    pub fn new(shapes: &Shapes, seed: u64) -> Option<Self> {
        (shapes.pieces.len() <= MOST_PIECES).then(|| Self {
            rng: Rng::with_seed(seed),
            count: 0,
            blame: vec![0.; shapes.sections],
            least: 0,
        })
    }

    pub fn can_improve(&self, aim: &Aim) -> bool {
        self.least < aim.best()
    }

    pub fn attempt(&mut self, shapes: &Shapes, aim: &mut Aim, meter: &mut Meter) {
        // Half go straight for the goal, where having no slack prunes the most. The others take
        // a step, usually a small one, down from the best.
        let (least, most) = (self.least.max(aim.goal), aim.best() - 1);
        let step = ((most - least) as f64 * self.rng.f64().powi(3)) as u64;
        let capacity = if self.rng.bool() { least } else { most.saturating_sub(step).max(least) };
        let tilt = self.rng.f64();
        let appeal: Vec<_> = (shapes.pieces.iter())
            .map(|piece| (piece.bulk(tilt) + APPEAL_NOISE * self.rng.f64()) as f32)
            .collect();
        self.blame.iter_mut().for_each(|blame| *blame *= BLAME_KEPT);
        self.count += 1;
        let dead_ends = FEWEST_DEAD_ENDS << (self.count.trailing_zeros() / 2);
        let outlook = Outlook::new(shapes, capacity, &appeal, &mut self.blame);
        match Descent::new(outlook, dead_ends, meter).run() {
            Verdict::Packed(offsets) => aim.offer(shapes.packing(offsets)),
            Verdict::Impossible => {
                self.least = capacity + 1;
                if shapes.pieces.iter().all(|piece| shapes.is_rectangle(piece)) {
                    aim.goal = self.least;
                }
            }
            Verdict::Unknown => {}
        }
    }
}
