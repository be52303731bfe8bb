//! Pieces that lie in a row.

use core::ops::Range;

use super::{Piece, Pieces, Zone};
use crate::cuda::pool::mark::Mark;
use crate::cuda::pool::tickets::PieceId;

/// Free pieces that follow one another.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub first: PieceId,
    pub start: u64,
    pub size: usize,
}

impl Run {
    pub fn range(self) -> Range<u64> {
        self.start..self.start + self.size as u64
    }
}

impl Pieces {
    /// The longest runs of pieces whose marks are `usable`.
    pub fn runs(&self, zone: Zone, usable: impl Fn(Mark) -> bool) -> impl Iterator<Item = Run> {
        let free = (0..self.shelves.len()).flat_map(move |lane| self.shelf(lane, zone));
        free.filter_map(move |first| {
            let follows = self[first].before.and_then(|id| self[id].mark()).is_some_and(&usable);
            let size = if follows { 0 } else { self.reach(Some(first), |p| p.after, &usable) };
            (size > 0).then(|| Run { first, start: self[first].start, size })
        })
    }

    /// The bytes in the `usable` pieces that lie in a row, from `first` in the direction of `step`.
    pub fn reach(
        &self,
        first: Option<PieceId>,
        step: impl Fn(&Piece) -> Option<PieceId>,
        usable: impl Fn(Mark) -> bool,
    ) -> usize {
        core::iter::successors(first, |&id| step(&self[id]))
            .take_while(|&id| self[id].mark().is_some_and(&usable))
            .map(|id| self[id].size)
            .sum()
    }

    /// The pieces, from `from` on, that hold some of `range`.
    pub fn overlapping(&self, from: PieceId, range: Range<u64>) -> impl Iterator<Item = PieceId> {
        core::iter::successors(Some(from), |&id| self[id].after)
            .skip_while(move |&id| self[id].end() <= range.start)
            .take_while(move |&id| self[id].start < range.end)
    }
}
