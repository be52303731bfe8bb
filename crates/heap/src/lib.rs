//! The lock-free heap of `tensalloc`, for programs that want only a global allocator.
//!
//! ```
//! #[global_allocator]
//! static ALLOC: tensalloc_heap::Tensalloc = tensalloc_heap::Tensalloc;
//! # assert_eq!(vec![1u8; 1 << 20].len(), 1 << 20);
//! ```
//!
//! The `tensalloc` crate re-exports every item here, and adds tensor storage, GPU pools and the
//! profiler.

#![cfg_attr(tensalloc_loom, allow(clippy::modulo_one, reason = "loom shrinks tables to one entry"))]

#[cfg(feature = "allocator-api2")]
mod allocator_api2;
// The hidden modules are for this workspace, whose crates pin each other's exact versions.
#[doc(hidden)]
pub mod global;
#[cfg(has_heap)]
mod heap;
#[cfg(unix)]
#[doc(hidden)]
pub mod on_load;
#[cfg(has_heap)]
#[doc(hidden)]
pub mod os;
#[doc(hidden)]
pub mod sync;

pub use global::{Stats, Tensalloc, set_limit, stats, trim};

/// For this workspace's models, fuzzers and libraries. Anything here may change in any release, and
/// its safe functions may have preconditions that nothing checks.
#[doc(hidden)]
pub mod internal {
    #[cfg(has_heap)]
    pub use crate::global::internal as global;
    /// The heap as a value, and the layer that it stands on.
    #[cfg(has_heap)]
    pub mod heap {
        pub use crate::global::observer_slot::ObserverSlot;
        pub use crate::heap::geometry::{FRAME, PAGE, SMALL_MAX};
        pub use crate::heap::{Cache, Clocks, Heap, HugePages, Local};
        pub use crate::os::{Backing, Blank, Extent, Kernel, MoveError, Os, Room, pointer};
        pub use crate::os::{Errno, IS_POSIX_ONLY, intercept};
    }
    #[cfg(tensalloc_count)]
    pub use crate::sync::counted::counts;
    #[cfg(tensalloc_loom)]
    pub use crate::sync::modelled::bound_stale_reads;
}
