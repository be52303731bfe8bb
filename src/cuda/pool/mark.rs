//! Points in the order of a device's work.

/// A sequence of work, as the pool sees it: a stream, or a stream's part in a capture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LaneId(pub u32);

impl LaneId {
    /// Stands for work that is known to be complete.
    pub const DONE: Self = Self(0);
    /// Stands for several marks at once. The epoch says which.
    pub const JOINT: Self = Self(1);
    /// Stands for work on a stream that could not be identified.
    pub const UNKNOWN: Self = Self(2);

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0 as usize
    }
}

/// The work that a lane had been given by the end of an epoch. An epoch ends when an event is
/// recorded. Epochs rise across the whole pool, so a mark keeps its meaning when its lane is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub lane: LaneId,
    pub epoch: u64,
}

impl Mark {
    pub const DONE: Self = Self { lane: LaneId::DONE, epoch: 0 };

    /// One mark for both, if they are of one lane.
    #[inline]
    pub fn merged(self, other: Self) -> Option<Self> {
        let joins = self.lane == other.lane && (self.lane != LaneId::JOINT || self == other);
        joins.then(|| Self { lane: self.lane, epoch: self.epoch.max(other.epoch) })
    }
}
