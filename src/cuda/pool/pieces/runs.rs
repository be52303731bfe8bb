//! Pieces that lie in a row.

use core::ops::Range;

use super::{Piece, Pieces, Zone};
use crate::cuda::pool::mark::Mark;
use crate::cuda::pool::tickets::PieceId;
use crate::cuda::pool::tuning::HANDLE_MIN;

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
    /// The longest runs of pieces whose marks are `usable`, but for single pieces with no whole handle.
    /// Only the `most` latest [`notable`](Self::notable) pieces are tried as their starts.
    pub fn runs(
        &self,
        zone: Zone,
        most: usize,
        usable: impl Fn(Mark) -> bool,
    ) -> impl Iterator<Item = Run> {
        self.runs_from(self.notable().take(most).filter(move |&id| self[id].zone == zone), usable)
    }

    /// Those of the longest runs of `usable` pieces that start with one of `firsts`.
    pub fn runs_from(
        &self,
        firsts: impl Iterator<Item = PieceId>,
        usable: impl Fn(Mark) -> bool,
    ) -> impl Iterator<Item = Run> {
        firsts.filter_map(move |first| {
            let follows = self[first].before.and_then(|id| self[id].mark()).is_some_and(&usable);
            let size = if follows { 0 } else { self.reach(Some(first), |p| p.after, &usable) };
            (size > 0).then(|| Run { first, start: self[first].start, size })
        })
    }

    /// Every free piece that has a free neighbour or a whole handle, and perhaps other free ones.
    pub fn notable(&self) -> impl Iterator<Item = PieceId> {
        self.notable.iter().filter(|&id| self[id].mark().is_some())
    }

    /// Drops from [`notable`](Self::notable) the pieces that need not be there, until its `most` latest do.
    pub fn prune_notable(&mut self, most: usize, holds_handle: impl Fn(Range<u64>) -> bool) {
        let all = &self.all;
        let is_free = |id: PieceId| all[id.index()].mark().is_some();
        self.notable.prune(most, |id| {
            let piece = &all[id.index()];
            let is_in_run = piece.before.is_some_and(is_free) || piece.after.is_some_and(is_free);
            is_free(id) && (is_in_run || holds_handle(piece.start..piece.end()))
        });
    }

    /// Keeps [`notable`](Self::notable) complete, for a piece that has just become free.
    #[inline]
    pub(super) fn note_free(&mut self, id: PieceId) {
        let Piece { size, before, after, .. } = self[id];
        let mut is_notable = size >= HANDLE_MIN;
        for neighbour in [before, after].into_iter().flatten() {
            if self[neighbour].mark().is_some() {
                self.notable.add(neighbour);
                is_notable = true;
            }
        }
        if is_notable {
            self.notable.add(id);
        }
    }

    /// The first of the `usable` pieces that lie in a row just before `id`, or `id` if there are none.
    pub fn start_of_run_before(&self, id: PieceId, usable: impl Fn(Mark) -> bool) -> PieceId {
        let before = core::iter::successors(self[id].before, |&id| self[id].before);
        before.take_while(|&id| self[id].mark().is_some_and(&usable)).last().unwrap_or(id)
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
