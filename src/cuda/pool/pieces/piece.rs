//! One stretch of the pool's addresses.

use super::shelves::Shelved;
use crate::cuda::pool::mark::{LaneId, Mark};
use crate::cuda::pool::tickets::PieceId;
use crate::cuda::pool::tuning::SMALL_MAX;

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
    pub(super) fn merged(self, other: Self) -> Option<Self> {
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
    /// Where it stands while it is free or a hole.
    pub(super) shelved: Shelved,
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
