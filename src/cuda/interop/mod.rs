//! Pool memory in the hands of cudarc, the host and PyTorch.

mod buffer;
mod imported;
mod pinned;
mod snapshot;
mod streams;
mod visits;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use buffer::{Buffer, KernelArg, Part};
pub use imported::Imported;
pub use pinned::{PinnedBuffer, PinnedPool};
pub use snapshot::Snapshot;

use super::driver::{DriverError, unless_forked};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/cuda-interop.md")]
struct Manual;

/// Nothing here leaves its state broken by a panic. A forked child must not get this far.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
