#![doc = include_str!("../README.md")]
#![cfg_attr(tensalloc_loom, allow(clippy::modulo_one, reason = "loom shrinks tables to one entry"))]

pub mod adapters;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
pub mod host;
#[cfg(feature = "plan")]
pub mod plan;
pub mod profile;
#[cfg(target_os = "linux")]
pub mod shared;
pub mod storage;

pub use device::{Device, ParseDeviceError};
pub use storage::{Storage, WeakStorage};
#[cfg(unix)]
use tensalloc_heap::on_load;
use tensalloc_heap::sync;
#[doc(inline)]
pub use tensalloc_heap::{
    HugePages, Stats, Tensalloc, ThreadStats, reset_peak, set_decay_time, set_huge_pages,
    set_limit, set_move_pages, set_reclaim, stats, thread_stats, trim,
};

/// For this workspace's models, fuzzers and libraries. Anything here may change in any release, and
/// its safe functions may have preconditions that nothing checks.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "cuda")]
    pub mod cuda {
        pub use crate::cuda::internal::*;
    }
    pub mod profile {
        pub use crate::profile::internal::*;
    }
    #[cfg(target_os = "linux")]
    pub mod shared {
        pub use crate::shared::internal::*;
    }
    #[cfg_attr(
        not(unix),
        allow(unused_imports, reason = "it is empty where there is no heap")
    )]
    pub use tensalloc_heap::internal::*;
}
