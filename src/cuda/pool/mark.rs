//! Points in the order of a device's work.

use core::ffi::c_void;
use core::num::NonZeroU64;
use core::ptr;

use crate::cuda::driver::{Result, StreamRef};

/// The stream that a block known by pointer was made on. As in PyTorch and CuPy, that is a handle. Only
/// the per-thread default stream, whose handle every thread shares, goes by its id, with the top bit set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Home(pub NonZeroU64);

impl Home {
    /// `CU_STREAM_LEGACY`, which null means too.
    pub const LEGACY: Self = Self(NonZeroU64::MIN);
    const PER_THREAD: u64 = 1 << 63;

    /// `stream` is not capturing.
    #[inline]
    pub fn of(stream: StreamRef<'_>) -> Result<Self> {
        match stream.is_per_thread() {
            true => Ok(Self::of_word(stream.id()? | Self::PER_THREAD)),
            false => Ok(Self::of_handle(stream.handle())),
        }
    }

    /// Does not tell threads' default streams apart.
    #[inline]
    pub fn of_handle(handle: *mut c_void) -> Self {
        Self::of_word(handle.addr() as u64)
    }

    #[inline]
    fn of_word(word: u64) -> Self {
        NonZeroU64::new(word).map_or(Self::LEGACY, Self)
    }

    /// The `CUstream`.
    #[inline]
    pub fn handle(self) -> *mut c_void {
        match self.0.get() {
            1 => ptr::null_mut(),
            Self::PER_THREAD.. => ptr::without_provenance_mut(2),
            handle => ptr::with_exposed_provenance_mut(handle as usize),
        }
    }
}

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
