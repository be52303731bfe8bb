//! Stream-ordered pools of GPU memory.

mod driver;
mod interop;
mod pool;

pub use driver::{DriverError, DriverErrorKind};
pub use interop::{Buffer, KernelArg, Part, PinnedBuffer, PinnedPool, Snapshot};
#[cfg(feature = "plan")]
pub(crate) use pool::is_capturing;
pub use pool::{Graph, Pool, PoolStats, PoolStream};

/// For the models, the fuzzers and the command.
#[doc(hidden)]
pub mod internal {
    pub use super::driver::{
        Address, Capture, CaptureMode, Context, DriverError, DriverErrorKind, DriverPool, Event,
        Graph, GraphExec, Handle, OwnedStream, Relaxed, Result, StreamRef, device_count, is_forked,
        unless_forked, version,
    };
    pub use super::pool::hidden::{
        BlockState, Cache, LaneId, PieceId, Segment, SegmentBlock, Tickets,
    };
}
