//! Vector clocks.

/// One operation: its queue, and its number there, from 1. Number 0 is the queue's start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub queue: usize,
    pub number: u64,
}

/// A set of operations that holds, with each, all before it in its queue.
#[derive(Clone, Debug, Default)]
pub struct Clock(Vec<u64>);

impl Clock {
    pub fn covers(&self, stamp: Stamp) -> bool {
        self.0.get(stamp.queue).copied().unwrap_or(0) >= stamp.number
    }

    pub fn includes(&self, other: &Self) -> bool {
        other.0.iter().enumerate().all(|(queue, &number)| self.covers(Stamp { queue, number }))
    }

    pub fn add(&mut self, stamp: Stamp) {
        self.widen(stamp.queue + 1);
        self.0[stamp.queue] = self.0[stamp.queue].max(stamp.number);
    }

    pub fn join(&mut self, other: &Self) {
        self.widen(other.0.len());
        self.0.iter_mut().zip(&other.0).for_each(|(mine, &theirs)| *mine = theirs.max(*mine));
    }

    fn widen(&mut self, queues: usize) {
        self.0.resize(self.0.len().max(queues), 0);
    }
}

/// An operation, with all that happens before it.
#[derive(Clone, Debug, Default)]
pub struct Point {
    pub stamp: Stamp,
    pub clock: Clock,
}
