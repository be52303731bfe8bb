//! The pool's addresses, cut into pieces. This is bookkeeping alone, and knows nothing of the driver.
//!
//! Pieces are chained in address order. A free one also stands on the shelf of the lane that used it
//! last, and merges only with neighbours on that shelf: merging across lanes would make memory whose
//! work is complete wait for work that is not.

use core::ops::{Index, IndexMut, Range};

use super::bins::{Bin, Bins};
use super::mark::{LaneId, Mark};
use super::tickets::PieceId;
use super::tuning::{BIN_SCAN, SMALL_MAX};

/// Small and large blocks have separate addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Zone {
    Small,
    Large,
}

impl Zone {
    pub const ALL: [Self; 2] = [Self::Small, Self::Large];

    #[inline]
    pub fn of(size: usize) -> Self {
        if size <= SMALL_MAX { Self::Small } else { Self::Large }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Status {
    /// A block: live, or in a cache.
    Taken,
    /// Usable after the mark.
    Free(Mark),
    /// Addresses with no memory behind them.
    Hole,
    /// Addresses whose memory has moved on, and which may be unmapped after the mark.
    Vacated(Mark),
    /// No piece has this number now.
    Spare,
}

impl Status {
    /// The status of two neighbours as one piece, if they may be one.
    #[inline]
    fn merged(self, other: Self) -> Option<Self> {
        match (self, other) {
            (Self::Free(a), Self::Free(b)) => a.merged(b).map(Self::Free),
            (Self::Hole, Self::Hole) => Some(Self::Hole),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Piece {
    pub start: u64,
    pub size: usize,
    pub status: Status,
    pub zone: Zone,
    /// For a block: how many were made before it, and on which lane it was made.
    pub birth: (u64, LaneId),
    /// The neighbours by address.
    pub before: Option<PieceId>,
    pub after: Option<PieceId>,
    /// The bin of a free piece, and its neighbours there.
    bin: Bin,
    newer: Option<PieceId>,
    older: Option<PieceId>,
}

impl Piece {
    pub fn end(&self) -> u64 {
        self.start + self.size as u64
    }

    pub fn holds(&self, address: u64) -> bool {
        (self.start..self.end()).contains(&address)
    }

    pub fn mark(&self) -> Option<Mark> {
        match self.status {
            Status::Free(mark) => Some(mark),
            _ => None,
        }
    }
}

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

#[derive(Debug, Default)]
pub struct Pieces {
    all: Vec<Piece>,
    spare: Vec<PieceId>,
    /// By lane, then by zone.
    shelves: Vec<[Bins; 2]>,
    holes: Vec<PieceId>,
}

impl Index<PieceId> for Pieces {
    type Output = Piece;

    #[inline]
    fn index(&self, id: PieceId) -> &Piece {
        &self.all[id.index()]
    }
}

impl IndexMut<PieceId> for Pieces {
    #[inline]
    fn index_mut(&mut self, id: PieceId) -> &mut Piece {
        &mut self.all[id.index()]
    }
}

impl Pieces {
    /// Adds addresses that have no neighbours.
    pub fn add(&mut self, zone: Zone, start: u64, size: usize, status: Status) {
        let birth = (0, LaneId::DONE);
        let (before, after, newer, older, bin) = (None, None, None, None, Bin::default());
        let id = self.store(Piece {
            start,
            size,
            status,
            zone,
            birth,
            before,
            after,
            bin,
            newer,
            older,
        });
        self.list(id);
    }

    /// Forgets a taken piece that has no neighbours.
    pub fn remove(&mut self, id: PieceId) {
        debug_assert!(self[id].before.is_none() && self[id].after.is_none());
        self.discard(id);
    }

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

    /// Takes the first `size` bytes of a free piece or a hole.
    #[inline]
    pub fn take(&mut self, id: PieceId, size: usize) {
        self.unlist(id);
        if self[id].size > size {
            let rest = self.split(id, size);
            self.list(rest);
        }
        self[id].status = Status::Taken;
    }

    /// Takes `size` bytes for `lane` from one end of a free piece, and returns them. It picks the end
    /// beside that lane's older block, or failing that any older block. Blocks that last then lie
    /// together, and the rest of the piece soon joins other free memory.
    #[inline]
    pub fn take_beside_elder(&mut self, id: PieceId, size: usize, lane: LaneId) -> PieceId {
        let rank = |side: Option<PieceId>| match side.map(|id| &self[id]) {
            None => (false, 0),
            Some(&Piece { status: Status::Taken, birth: (age, owner), .. }) => (owner != lane, age),
            Some(_) => (true, u64::MAX),
        };
        let Piece { size: whole, before, after, .. } = self[id];
        if whole == size || rank(before) <= rank(after) {
            self.take(id, size);
            return id;
        }
        self.unlist(id);
        let end = self.split(id, whole - size);
        self.list(id);
        self[end].status = Status::Taken;
        end
    }

    /// Takes `range`, which free pieces cover from `from` or a later one on, as one piece.
    pub fn take_range(&mut self, from: PieceId, range: Range<u64>) -> PieceId {
        let mut id = self.overlapping(from, range.clone()).next().expect("pieces cover the range");
        if self[id].start < range.start {
            self.unlist(id);
            let rest = self.split(id, (range.start - self[id].start) as usize);
            self.list(id);
            self.list(rest);
            id = rest;
        }
        let wanted = |piece: &Piece| {
            debug_assert!(piece.mark().is_some());
            (piece.end().min(range.end) - piece.start) as usize
        };
        self.take(id, wanted(&self[id]));
        while self[id].end() < range.end {
            let next = self[id].after.expect("pieces cover the range");
            self.take(next, wanted(&self[next]));
            self.absorb_next(id);
        }
        id
    }

    /// Gives a taken or vacated piece its new status, and merges it with its like on either side.
    #[inline]
    pub fn put(&mut self, mut id: PieceId, mut status: Status) {
        debug_assert!(matches!(self[id].status, Status::Taken | Status::Vacated(_)));
        if let Some(after) = self[id].after
            && let Some(merged) = status.merged(self[after].status)
        {
            self.unlist(after);
            self.absorb_next(id);
            status = merged;
        }
        if let Some(before) = self[id].before
            && let Some(merged) = status.merged(self[before].status)
        {
            self.unlist(before);
            self.absorb_next(before);
            (id, status) = (before, merged);
        }
        self[id].status = status;
        self.list(id);
    }

    /// Moves the pieces of `lane` whose marks are done to the shelf that every lane may use.
    pub fn settle(&mut self, lane: LaneId, is_done: impl Fn(Mark) -> bool) {
        let shelf = Zone::ALL.into_iter().flat_map(|zone| self.shelf(lane.index(), zone));
        let done: Vec<_> = shelf.filter(|&id| self[id].mark().is_some_and(&is_done)).collect();
        for id in done {
            self.take(id, self[id].size);
            self.put(id, Status::Free(Mark::DONE));
        }
    }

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

    /// Every free piece, in no order.
    pub fn free(&self) -> impl Iterator<Item = PieceId> {
        let shelves = (0..self.shelves.len()).flat_map(|lane| Zone::ALL.map(|zone| (lane, zone)));
        shelves.flat_map(|(lane, zone)| self.shelf(lane, zone))
    }

    pub fn holes(&self) -> &[PieceId] {
        &self.holes
    }

    /// Every piece, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (PieceId, &Piece)> {
        let numbered = (1..).filter_map(PieceId::new).zip(&self.all);
        numbered.filter(|(_, piece)| piece.status != Status::Spare)
    }

    fn shelf(&self, lane: usize, zone: Zone) -> impl Iterator<Item = PieceId> {
        let heads = self.shelves.get(lane).into_iter().flat_map(move |s| s[zone as usize].heads());
        heads.flat_map(|head| self.bin(Some(head)))
    }

    #[inline]
    fn bin(&self, head: Option<PieceId>) -> impl Iterator<Item = PieceId> {
        core::iter::successors(head, |&id| self[id].older)
    }

    /// Cuts an unlisted piece after `size` bytes, and returns the rest, unlisted too.
    #[inline]
    fn split(&mut self, id: PieceId, size: usize) -> PieceId {
        let whole = self[id];
        let (start, before) = (whole.start + size as u64, Some(id));
        let rest = self.store(Piece { start, size: whole.size - size, before, ..whole });
        if let Some(after) = whole.after {
            self[after].before = Some(rest);
        }
        (self[id].size, self[id].after) = (size, Some(rest));
        rest
    }

    /// Joins two unlisted neighbours.
    #[inline]
    fn absorb_next(&mut self, id: PieceId) {
        let next = self[id].after.expect("the piece has a neighbour");
        let Piece { size, after, .. } = self[next];
        if let Some(after) = after {
            self[after].before = Some(id);
        }
        self[id].size += size;
        self[id].after = after;
        self.discard(next);
    }

    #[inline]
    fn store(&mut self, piece: Piece) -> PieceId {
        if let Some(id) = self.spare.pop() {
            self[id] = piece;
            return id;
        }
        self.all.push(piece);
        let number = u32::try_from(self.all.len()).ok();
        number.and_then(PieceId::new).expect("no device holds 2^32 pieces")
    }

    #[inline]
    fn discard(&mut self, id: PieceId) {
        self[id].status = Status::Spare;
        self.spare.push(id);
    }

    #[inline]
    fn list(&mut self, id: PieceId) {
        let Piece { status, zone, size, .. } = self[id];
        match status {
            Status::Free(Mark { lane, .. }) => {
                if self.shelves.len() <= lane.index() {
                    self.shelves.resize_with(lane.index() + 1, Default::default);
                }
                let (bins, bin) = (&mut self.shelves[lane.index()][zone as usize], Bin::of(size));
                let older = bins.head(bin);
                bins.set_head(bin, Some(id));
                if let Some(older) = older {
                    self[older].newer = Some(id);
                }
                let piece = &mut self[id];
                (piece.bin, piece.newer, piece.older) = (bin, None, older);
            }
            Status::Hole => self.holes.push(id),
            _ => {}
        }
    }

    #[inline]
    fn unlist(&mut self, id: PieceId) {
        let Piece { status, zone, bin, newer, older, .. } = self[id];
        let Status::Free(Mark { lane, .. }) = status else {
            return self.holes.retain(|&hole| hole != id);
        };
        match newer {
            Some(newer) => self[newer].older = older,
            None => self.shelves[lane.index()][zone as usize].set_head(bin, older),
        }
        if let Some(older) = older {
            self[older].newer = newer;
        }
    }

    /// Panics unless the chains, the shelves and the holes agree.
    pub fn check(&self) {
        let mut listed: Vec<_> = self.holes.clone();
        for (lane, zone) in (0..self.shelves.len()).flat_map(|l| Zone::ALL.map(|z| (l, z))) {
            for id in self.shelf(lane, zone) {
                let piece = &self[id];
                assert_eq!(piece.mark().map(|mark| mark.lane.index()), Some(lane));
                assert_eq!((piece.zone, piece.bin), (zone, Bin::of(piece.size)));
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
            }
        }
    }
}
