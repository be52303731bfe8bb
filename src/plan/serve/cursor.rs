//! Which recorded request a lane has come to.

use core::alloc::Layout;
use core::ops::Range;

use super::ReplayStats;
use super::replay::Request;

/// How far to each side a request that is out of place is looked for. It covers an operator that is
/// left out; farther off, an equal size is more likely another layer's.
const REACH: usize = 4;

/// A lane's place among a replay's requests, and what became of its own.
#[derive(Default)]
pub struct Cursor {
    lane: Range<usize>,
    /// The request after the last that was matched.
    next: usize,
    /// How many have found no match since. Each may have replaced a recorded one, or been extra.
    missed: usize,
    pub stats: ReplayStats,
}

impl Cursor {
    /// At the start of the requests in `lane`.
    pub fn new(lane: Range<usize>) -> Self {
        Self { next: lane.start, lane, ..Self::default() }
    }

    /// For a worker that comes back. One that has been through all its requests starts over, since a
    /// thread pool may give it more tasks than it had in the recording.
    pub fn resume(&self) -> Self {
        let next = if self.next == self.lane.end { self.lane.start } else { self.next };
        Self { lane: self.lane.clone(), next, missed: self.missed, stats: ReplayStats::default() }
    }

    /// Moves past the recorded request that this one is taken for, and returns its offset.
    pub fn advance(&mut self, requests: &[Request], layout: Layout) -> Option<usize> {
        let matches =
            |&index: &usize| self.lane.contains(&index) && requests[index].layout == layout;
        let expected = self.next + self.missed;
        let nearby = (1..=REACH).flat_map(|by| [expected + by, expected.wrapping_sub(by)]);
        let found = Some(expected).filter(matches);
        let Some(index) = found.or_else(|| [self.next].into_iter().chain(nearby).find(matches))
        else {
            self.missed += 1;
            self.stats.deviated += 1;
            return None;
        };
        (self.next, self.missed) = (index + 1, 0);
        Some(requests[index].offset)
    }
}
