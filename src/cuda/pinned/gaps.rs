//! The free addresses of one chunk. Each call takes logarithmic time, however many gaps alignment has left.

use core::ops::Range;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Gaps {
    /// The end of each gap, by its start. No two touch.
    ends: BTreeMap<usize, usize>,
    /// The length and the start of each.
    by_length: BTreeSet<(usize, usize)>,
}

impl Gaps {
    pub fn longest(&self) -> usize {
        self.by_length.last().map_or(0, |&(len, _)| len)
    }

    /// Takes `len` bytes at a multiple of `align`, and says where.
    pub fn take(&mut self, len: usize, align: usize) -> Option<usize> {
        let fits = |&&(room, start): &&(usize, usize)| {
            start.checked_next_multiple_of(align).is_some_and(|at| at - start <= room - len)
        };
        let shortest_of = |least| self.by_length.range((least, 0)..).next();
        // The shortest may start at the wrong place. One that is longer by the alignment cannot.
        let found = shortest_of(len).filter(fits).or_else(|| shortest_of(len.checked_add(align)?));
        let &(_, start) =
            found.or(self.by_length.last().filter(|gap| gap.0 >= len).filter(fits))?;
        let (at, end) = (start.next_multiple_of(align), self.remove(start));
        self.insert(start..at);
        self.insert(at + len..end);
        Some(at)
    }

    pub fn give_back(&mut self, mut free: Range<usize>) {
        if let Some((&start, _)) =
            self.ends.range(..free.start).next_back().filter(|(_, end)| **end == free.start)
        {
            self.remove(start);
            free.start = start;
        }
        if self.ends.contains_key(&free.end) {
            free.end = self.remove(free.end);
        }
        self.insert(free);
    }

    fn insert(&mut self, gap: Range<usize>) {
        if !gap.is_empty() {
            self.ends.insert(gap.start, gap.end);
            self.by_length.insert((gap.len(), gap.start));
        }
    }

    /// Returns the end of the gap.
    fn remove(&mut self, start: usize) -> usize {
        let end = self.ends.remove(&start).expect("a gap starts there");
        self.by_length.remove(&(end - start, start));
        end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_and_disjoint_and_merge_again() {
        let (mut gaps, mut rng, all) =
            (Gaps::default(), fastrand::Rng::with_seed(1), 4096..1 << 20);
        gaps.give_back(all.clone());
        let mut live: Vec<Range<usize>> = Vec::new();
        for _ in 0..20_000 {
            let (len, align) = (128 * rng.usize(1..64), 128 << rng.usize(..7));
            match gaps.take(len, align) {
                Some(at) => {
                    assert!(at % align == 0 && all.start <= at && at + len <= all.end);
                    assert!(live.iter().all(|other| other.end <= at || at + len <= other.start));
                    live.push(at..at + len);
                }
                None => {
                    assert!(gaps.longest() < len + align);
                    gaps.give_back(live.swap_remove(rng.usize(..live.len())));
                }
            }
        }
        live.into_iter().for_each(|block| gaps.give_back(block));
        assert_eq!(gaps.take(all.len(), 4096), Some(all.start));
    }
}
