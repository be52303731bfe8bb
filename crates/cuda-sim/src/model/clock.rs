//! Vector clocks.
//!
//! Every queue and event has a clock with a number for every queue, and most of those numbers are
//! what the host knew at the time. So clocks share runs of numbers, and copy a run to change it.

use std::sync::Arc;

/// How many queues' numbers are shared together. With 16,384 queues, a clock's pointers then take
/// as much room as four runs.
const RUN: usize = 64;

/// `None` is all zeros.
type Run = Option<Arc<[u64; RUN]>>;

/// Whether no number of `other` is above its like in `run`.
fn dominates(run: &Run, other: &Run) -> bool {
    match (run, other) {
        (_, None) => true,
        (None, Some(other)) => **other == [0; RUN],
        (Some(run), Some(other)) => {
            Arc::ptr_eq(run, other) || run.iter().zip(other.iter()).all(|(a, b)| a >= b)
        }
    }
}

/// One operation: its queue, and its number there, from 1. Number 0 is the queue's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub queue: usize,
    pub number: u64,
}

/// A set of operations that holds, with each, all before it in its queue.
#[derive(Clone, Debug, Default)]
pub struct Clock(Vec<Run>);

impl Clock {
    pub fn covers(&self, stamp: Stamp) -> bool {
        let run = self.0.get(stamp.queue / RUN).and_then(Option::as_ref);
        run.map_or(0, |run| run[stamp.queue % RUN]) >= stamp.number
    }

    pub fn includes(&self, other: &Self) -> bool {
        let mine = self.0.iter().chain(std::iter::repeat(&None));
        mine.zip(&other.0).all(|(mine, theirs)| dominates(mine, theirs))
    }

    pub fn add(&mut self, stamp: Stamp) {
        if !self.covers(stamp) {
            self.widen(stamp.queue / RUN + 1);
            let run = self.0[stamp.queue / RUN].get_or_insert_with(|| Arc::new([0; RUN]));
            Arc::make_mut(run)[stamp.queue % RUN] = stamp.number;
        }
    }

    pub fn join(&mut self, other: &Self) {
        self.widen(other.0.len());
        for (mine, theirs) in self.0.iter_mut().zip(&other.0) {
            if dominates(mine, theirs) {
                continue;
            }
            let is_behind = dominates(theirs, mine);
            match (mine, theirs) {
                (Some(mine), Some(theirs)) if !is_behind => {
                    let pairs = Arc::make_mut(mine).iter_mut().zip(theirs.iter());
                    pairs.for_each(|(mine, &theirs)| *mine = theirs.max(*mine));
                }
                (mine, _) => mine.clone_from(theirs),
            }
        }
    }

    fn widen(&mut self, runs: usize) {
        self.0.resize(self.0.len().max(runs), None);
    }
}

/// An operation, with all that happens before it.
#[derive(Clone, Debug, Default)]
pub struct Point {
    pub stamp: Stamp,
    pub clock: Clock,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clocks_that_share_runs_agree_with_plain_vectors() {
        const QUEUES: usize = 3 * RUN;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut clocks = vec![(Clock::default(), [0_u64; QUEUES]); 6];
        for step in 0..5_000 {
            let (theirs, their_numbers) = clocks[rng.usize(..6)].clone();
            let (clock, numbers) = &mut clocks[rng.usize(..6)];
            let includes = numbers.iter().zip(their_numbers).all(|(&mine, theirs)| mine >= theirs);
            assert_eq!(clock.includes(&theirs), includes);
            match rng.u8(..16) {
                0 => (*clock, *numbers) = (Clock::default(), [0; QUEUES]),
                1..8 => {
                    clock.join(&theirs);
                    *numbers =
                        std::array::from_fn(|queue| numbers[queue].max(their_numbers[queue]));
                }
                _ => {
                    let stamp = Stamp { queue: rng.usize(..QUEUES), number: rng.u64(..=step) };
                    clock.add(stamp);
                    numbers[stamp.queue] = numbers[stamp.queue].max(stamp.number);
                }
            }
            for (clock, numbers) in &clocks {
                for (queue, &number) in numbers.iter().enumerate() {
                    assert!(clock.covers(Stamp { queue, number }));
                    assert!(!clock.covers(Stamp { queue, number: number + 1 }));
                }
            }
        }
    }
}
