//! Points in the order of a device's work.

/// Names a timeline of one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TimelineId(pub u32);

impl TimelineId {
    /// Stands for work that is known to be complete.
    pub const DONE: Self = Self(0);
    /// Stands for several sync points at once. The epoch says which.
    pub const JOINED: Self = Self(1);
    /// Stands for work on a stream that could not be identified.
    pub const UNKNOWN: Self = Self(2);
    /// The legacy default stream.
    pub const LEGACY: Self = Self(3);

    /// For tables by timeline.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The work that a timeline had been given by the end of an epoch. Epochs rise across the whole pool, so
/// a sync point keeps its meaning when its timeline is closed and the id is reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyncPoint {
    pub timeline: TimelineId,
    pub epoch: u64,
}

impl SyncPoint {
    pub const DONE: Self = Self { timeline: TimelineId::DONE, epoch: 0 };

    /// The later of the two, if they are on one timeline.
    #[inline]
    pub fn merged(self, other: Self) -> Option<Self> {
        let Self { timeline, epoch } = self;
        let merges =
            timeline == other.timeline && (timeline != TimelineId::JOINED || self == other);
        merges.then(|| Self { timeline, epoch: epoch.max(other.epoch) })
    }
}
