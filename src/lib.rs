#![doc = include_str!("../README.md")]
#![cfg_attr(tensalloc_loom, allow(clippy::modulo_one, reason = "loom shrinks tables to one entry"))]

pub mod adapters;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod global;
#[cfg(has_heap)]
mod heap;
pub mod host;
#[cfg(unix)]
mod on_load;
#[cfg(has_heap)]
mod os;
#[cfg(feature = "plan")]
pub mod plan;
pub mod profile;
#[cfg(target_os = "linux")]
pub mod shared;
pub mod storage;
mod sync;

pub use device::{Device, ParseDeviceError};
pub use global::{Stats, Tensalloc, set_limit, stats, trim};
pub use storage::{Storage, WeakStorage};

/// For this workspace's models, fuzzers and libraries. Anything here may change in any release, and
/// its safe functions may have preconditions that nothing checks.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "cuda")]
    pub mod cuda {
        pub use crate::cuda::internal::*;
    }
    #[cfg(has_heap)]
    pub use crate::global::internal as global;
    /// The heap as a value, and the layer that it stands on.
    #[cfg(has_heap)]
    pub mod heap {
        pub use crate::global::observer_slot::ObserverSlot;
        pub use crate::heap::geometry::{FRAME, PAGE, SMALL_MAX};
        pub use crate::heap::{Cache, Clocks, Heap, HugePages, Local, Watch};
        pub use crate::os::{Backing, Blank, Extent, Kernel, MoveError, Os, Room, pointer};
    }
    pub mod profile {
        pub use crate::profile::internal::*;
    }
    #[cfg(target_os = "linux")]
    pub mod shared {
        pub use crate::shared::internal::*;
    }
    #[cfg(tensalloc_count)]
    pub use crate::sync::counted::counts;
    #[cfg(tensalloc_loom)]
    pub use crate::sync::modelled::bound_stale_reads;
}
