//! The lists in which idle pieces are found: each lane's shelf of bins, and the holes.

use super::bins::Bin;
use super::{Piece, Pieces, Status, Zone};
use crate::cuda::pool::mark::{LaneId, Mark};
use crate::cuda::pool::tickets::PieceId;
use crate::cuda::pool::tuning::BIN_SCAN;

/// The bin of a free piece, and the neighbours of a free piece or a hole in its list.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shelved {
    bin: Bin,
    newer: Option<PieceId>,
    older: Option<PieceId>,
}

impl Pieces {
    /// The smallest piece on `lane`'s shelf that holds `size` bytes, and of those the lowest.
    #[inline]
    pub fn fit(&self, lane: LaneId, size: usize) -> Option<PieceId> {
        let bins = &self.shelves.get(lane.index())?[Zone::of(size) as usize];
        let mut from = Bin::of(size);
        loop {
            let bin = bins.first_from(from)?;
            let (mut best, mut least) = (None, (usize::MAX, 0));
            for id in self.bin(bins.head(bin)).take(BIN_SCAN) {
                let piece = &self[id];
                if piece.size >= size && (piece.size, piece.start) < least {
                    (best, least) = (Some(id), (piece.size, piece.start));
                }
            }
            if best.is_some() {
                return best;
            }
            from = bin.next();
        }
    }

    /// The pieces on `lane`'s shelf, in no order.
    pub fn free_on(&self, lane: LaneId) -> impl Iterator<Item = PieceId> {
        Zone::ALL.into_iter().flat_map(move |zone| self.shelf(lane.index(), zone))
    }

    /// Of each shelf, the first `most` pieces of the bin for `size`, and as many of the larger bins.
    pub fn about_as_large(&self, size: usize, most: usize) -> impl Iterator<Item = PieceId> {
        self.shelves.iter().flat_map(move |shelf| {
            let (bins, own) = (&shelf[Zone::of(size) as usize], Bin::of(size));
            let larger = bins.heads_from(own.next()).flat_map(|head| self.bin(Some(head)));
            self.bin(bins.head(own)).take(most).chain(larger.take(most))
        })
    }

    /// The latest first.
    pub fn holes(&self, zone: Zone) -> impl Iterator<Item = PieceId> {
        self.bin(self.holes[zone as usize])
    }

    pub(super) fn shelf(&self, lane: usize, zone: Zone) -> impl Iterator<Item = PieceId> {
        let bins = self.shelves.get(lane).map(|shelf| &shelf[zone as usize]);
        let heads = bins.into_iter().flat_map(|bins| bins.heads_from(Bin::default()));
        heads.flat_map(|head| self.bin(Some(head)))
    }

    #[inline]
    fn bin(&self, head: Option<PieceId>) -> impl Iterator<Item = PieceId> {
        core::iter::successors(head, |&id| self[id].shelved.older)
    }

    #[inline]
    pub(super) fn list(&mut self, id: PieceId) {
        let Piece { status, zone, size, .. } = self[id];
        match status {
            Status::Free(Mark { lane, .. }) => {
                if self.shelves.len() <= lane.index() {
                    self.shelves.resize_with(lane.index() + 1, Default::default);
                }
                let (bins, bin) = (&mut self.shelves[lane.index()][zone as usize], Bin::of(size));
                let older = bins.head(bin);
                bins.set_head(bin, Some(id));
                self.link(id, bin, older);
                self.note_free(id);
            }
            Status::Hole => {
                let older = self.holes[zone as usize].replace(id);
                self.link(id, Bin::default(), older);
            }
            _ => {}
        }
    }

    /// Puts a piece at the head of the list that started with `older`.
    #[inline]
    fn link(&mut self, id: PieceId, bin: Bin, older: Option<PieceId>) {
        if let Some(older) = older {
            self[older].shelved.newer = Some(id);
        }
        self[id].shelved = Shelved { bin, newer: None, older };
    }

    #[inline]
    pub(super) fn unlist(&mut self, id: PieceId) {
        let Piece { status, zone, shelved: Shelved { bin, newer, older }, .. } = self[id];
        debug_assert!(matches!(status, Status::Free(_) | Status::Hole));
        match (newer, status) {
            (Some(newer), _) => self[newer].shelved.older = older,
            (None, Status::Free(Mark { lane, .. })) => {
                self.shelves[lane.index()][zone as usize].set_head(bin, older)
            }
            (None, _) => self.holes[zone as usize] = older,
        }
        if let Some(older) = older {
            self[older].shelved.newer = newer;
        }
    }

    /// Panics unless the chains, the shelves and the holes agree.
    pub fn check(&self) {
        let mut listed: Vec<_> = Zone::ALL.into_iter().flat_map(|zone| self.holes(zone)).collect();
        for (lane, zone) in (0..self.shelves.len()).flat_map(|l| Zone::ALL.map(|z| (l, z))) {
            for id in self.shelf(lane, zone) {
                let piece = &self[id];
                assert_eq!(piece.mark().map(|mark| mark.lane.index()), Some(lane));
                assert_eq!((piece.zone, piece.shelved.bin), (zone, Bin::of(piece.size)));
                listed.push(id);
            }
        }
        for (id, piece) in self.iter() {
            assert!(piece.size > 0);
            let idle = matches!(piece.status, Status::Free(_) | Status::Hole);
            assert_eq!(listed.iter().filter(|&&other| other == id).count(), usize::from(idle));
            if let Some(after) = piece.after.map(|after| &self[after]) {
                assert_eq!((after.before, after.start), (Some(id), piece.end()));
                assert_eq!(piece.status.merged(after.status), None);
                if piece.mark().and(after.mark()).is_some() {
                    let pair = [Some(id), piece.after];
                    assert_eq!(self.notable().filter(|&it| pair.contains(&Some(it))).count(), 2);
                }
            }
        }
    }
}
