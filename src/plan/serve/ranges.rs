//! Byte ranges that do not overlap.

use core::ops::Range;
use std::collections::BTreeMap;

/// Each range's end, by its start. No range is empty, nor is any argument.
#[derive(Default)]
pub struct Ranges(BTreeMap<usize, usize>);

impl Ranges {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        self.last_before(range.end).is_some_and(|last| last.end > range.start)
    }

    /// Adds `range` as an entry of its own, unless it overlaps one.
    pub fn try_insert(&mut self, range: &Range<usize>) -> bool {
        debug_assert!(!range.is_empty());
        let is_free = !self.overlaps(range);
        if is_free {
            self.0.insert(range.start, range.end);
        }
        is_free
    }

    /// Undoes [`try_insert`](Self::try_insert).
    pub fn remove(&mut self, range: &Range<usize>) {
        let end = self.0.remove(&range.start);
        debug_assert_eq!(end, Some(range.end));
    }

    /// Adds the bytes of `range`, merged with the entries that they touch.
    pub fn join(&mut self, range: &Range<usize>) {
        self.subtract(range);
        let before = self.last_before(range.start).filter(|last| last.end == range.start);
        let end = self.0.remove(&range.end).unwrap_or(range.end);
        self.0.insert(before.map_or(range.start, |last| last.start), end);
    }

    /// Takes the bytes of `range` out of every entry.
    pub fn subtract(&mut self, range: &Range<usize>) {
        while let Some(last) = self.last_before(range.end).filter(|last| last.end > range.start) {
            if last.end > range.end {
                self.0.insert(range.end, last.end);
            }
            if last.start < range.start {
                self.0.insert(last.start, range.start);
            } else {
                self.0.remove(&last.start);
            }
        }
    }

    fn last_before(&self, offset: usize) -> Option<Range<usize>> {
        self.0.range(..offset).next_back().map(|(&start, &end)| start..end)
    }
}

#[cfg(all(test, not(tensalloc_loom)))]
mod tests {
    use super::*;

    #[test]
    fn joins_and_subtractions_agree_with_a_bitmap() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut ranges, mut bits) = (Ranges::default(), 0_u64);
        for _ in 0..10_000 {
            let start = rng.usize(..48);
            let range = start..start + rng.usize(1..16);
            let mask = (1 << range.end) - (1 << range.start);
            assert_eq!(ranges.overlaps(&range), bits & mask != 0);
            if rng.bool() {
                ranges.join(&range);
                bits |= mask;
            } else {
                ranges.subtract(&range);
                bits &= !mask;
            }
            let runs = (bits & !(bits << 1)).count_ones();
            assert_eq!(ranges.0.len(), runs as usize);
        }
    }
}
