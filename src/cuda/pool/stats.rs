//! What a pool says of itself: its counters, and a map of its memory.

/// A pool's counters. Sizes are in bytes, with blocks rounded up to 512.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// In blocks that have not been freed.
    pub live: usize,
    /// Held, and in no live block.
    pub cached: usize,
    /// Held in all, which is what [`Pool::set_limit`](crate::cuda::Pool::set_limit) counts: `live + cached`. PyTorch calls it reserved.
    ///
    /// On a GPU without virtual memory management, it leaves out the rounding of the driver's own pool.
    pub resident: usize,
    /// The most that `resident` has been.
    pub peak: usize,
    /// The calls that reserved, made, mapped, unmapped or released memory.
    pub driver_calls: u64,
    /// How often a stream was made to wait for another, so that the pool need not grow.
    pub stream_waits: u64,
    /// How often a stream was made to wait for another that had used the same live block.
    pub use_waits: u64,
    /// How many handles of idle memory were mapped at further addresses, to make a large block.
    pub moves: u64,
}

/// Mapped addresses that follow one another.
#[derive(Clone, Debug)]
pub struct Segment {
    /// The first byte.
    pub address: u64,
    /// The sum of the blocks' sizes.
    pub size: usize,
    /// Whether it is for blocks of more than 1 MiB.
    pub is_large: bool,
    /// In address order.
    pub blocks: Vec<SegmentBlock>,
}

/// A part of a [`Segment`].
#[derive(Clone, Copy, Debug)]
pub struct SegmentBlock {
    /// The first byte.
    pub address: u64,
    /// After rounding.
    pub size: usize,
    /// Whether it is in use.
    pub state: BlockState,
    /// Tells streams apart: the one that made a live block, or that a pending one waits for.
    pub stream: u64,
}

/// Whether a [`SegmentBlock`] is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockState {
    /// Not freed.
    Live,
    /// Freed, behind work that is not known to be complete.
    Pending,
    /// Any stream may have it.
    Free,
}
