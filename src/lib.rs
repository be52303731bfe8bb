#![doc = include_str!("../README.md")]

pub mod adapters;
mod device;
mod global;
pub mod host;
pub mod profile;
#[cfg(target_os = "linux")]
pub mod shared;
pub mod storage;
mod sync;

pub use device::{Device, ParseDeviceError};
pub use global::{Stats, Tensalloc, set_limit, stats, trim};
pub use storage::{Storage, WeakStorage};

/// For this workspace's models, fuzzers and libraries. Anything here may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::profile::internal as profile;
    #[cfg(target_os = "linux")]
    pub use crate::shared::internal as shared;
}
