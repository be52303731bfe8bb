//! Stream-ordered pools of GPU memory, through cudarc 0.19.
//!
//! | Type | What it is |
//! |---|---|
//! | [`Pool`] | One GPU's memory, as an allocator of [`Storage`](crate::Storage)s |
//! | [`PoolStream`], [`Graph`] | A stream on which that memory is reused without a lock, and what it captures |
//! | [`Buffer`] | A device storage as elements, for cudarc's copies, kernels and libraries |
//! | [`PinnedPool`], [`PinnedBuffer`] | Host memory that a device copies while the host goes on |
//! | [`Snapshot`] | A pool's state, for PyTorch's viewer |
//!
//! It needs a driver for CUDA 12.0 or later at run time, and no toolkit to build. Without one, making a
//! pool is a [`DriverError`]. The tests and these examples run on a simulator, and none has run on a
//! card; `tensalloc doctor --gpu` checks yours.

mod buffer;
mod driver;
mod order;
mod pinned;
mod pool;
mod snapshot;

pub use buffer::{Buffer, KernelArg, Part};
pub use driver::{DriverError, DriverErrorKind};
pub use pinned::{PinnedBuffer, PinnedPool};
pub use pool::{Contents, Graph, Pool, PoolStats, PoolStream};
pub use snapshot::Snapshot;

#[cfg(doctest)]
#[doc = include_str!("../../docs/cuda.md")]
struct Manual;

/// For the models, the fuzzers and the command.
pub(crate) mod internal {
    pub use super::driver::{
        Address, Capture, CaptureMode, Context, DriverError, DriverErrorKind, DriverPool, Event,
        Graph, GraphExec, Handle, Imported, Latch, OwnedStream, Relaxed, Result, StreamRef,
        device_count, is_forked, unless_forked, version,
    };
    pub use super::order::{CaptureGate, TimelineId, is_retired};
    pub use super::pinned::PinnedBlock;
    #[cfg(target_os = "linux")]
    pub use super::pinned::{Loan, Loans};
    pub use super::pool::internal::*;
}
