//! Stream-ordered pools of GPU memory.

mod driver;
mod interop;
mod pool;

pub use driver::{DriverError, DriverErrorKind};
pub use interop::{Buffer, KernelArg, Part, PinnedBuffer, PinnedPool, Snapshot};
pub use pool::{Graph, Pool, PoolStats, PoolStream};

/// For the models, the fuzzers and the command.
pub(crate) mod internal {
    pub use super::driver::{
        Address, Capture, CaptureMode, Context, DriverError, DriverErrorKind, DriverPool, Event,
        Graph, GraphExec, Handle, OwnedStream, Relaxed, Result, StreamRef, device_count, is_forked,
        unless_forked, version,
    };
    pub use super::pool::hidden::{
        BlockState, Cache, LaneId, PieceId, Segment, SegmentBlock, Tickets,
    };
}
