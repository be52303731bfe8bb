//! The pool's addresses, cut into pieces. This is bookkeeping alone, and knows nothing of the driver.
//!
//! Pieces are chained in address order. A free one also stands on the shelf of the lane that used it
//! last, and merges only with neighbours on that shelf: merging across lanes would make memory whose
//! work is complete wait for work that is not.

mod bins;
mod notable;
mod piece;
mod runs;
mod shelves;

use core::ops::{Index, IndexMut, Range};

use bins::Bins;
use notable::Notable;
pub use piece::{Piece, Status, Zone};
pub use runs::Run;

use super::mark::{LaneId, Mark};
use super::tickets::PieceId;

#[derive(Debug, Default)]
pub struct Pieces {
    all: Vec<Piece>,
    spare: Vec<PieceId>,
    /// By lane, then by zone.
    shelves: Vec<[Bins; 2]>,
    /// The head of each zone's list.
    holes: [Option<PieceId>; 2],
    notable: Notable,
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
    pub fn add(&mut self, zone: Zone, start: u64, size: usize, status: Status) -> PieceId {
        let (birth, before, after, shelved) = ((0, LaneId::DONE), None, None, Default::default());
        let id = self.store(Piece { start, size, status, zone, birth, before, after, shelved });
        self.list(id);
        id
    }

    /// Forgets a taken piece that has no neighbours.
    pub fn remove(&mut self, id: PieceId) {
        debug_assert!(self[id].before.is_none() && self[id].after.is_none());
        self.discard(id);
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

    /// Gives the pieces on `lane`'s shelf their `simplified` marks, and moves them to those marks' shelves.
    pub fn settle(&mut self, lane: LaneId, simplified: impl Fn(Mark) -> Mark) {
        let changed = |id| {
            let mark = simplified(self[id].mark()?);
            (mark.lane != lane).then_some((id, mark))
        };
        for (id, mark) in self.free_on(lane).filter_map(changed).collect::<Vec<_>>() {
            self.take(id, self[id].size);
            self.put(id, Status::Free(mark));
        }
    }

    /// Every piece, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (PieceId, &Piece)> {
        let numbered = (1..).filter_map(PieceId::new).zip(&self.all);
        numbered.filter(|(_, piece)| piece.status != Status::Spare)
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
}
