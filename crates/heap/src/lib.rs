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
#[cfg(has_heap)]
mod geometry;
#[doc(hidden)]
pub mod global;
#[cfg(has_heap)]
mod heap;
mod huge_pages;
#[cfg(unix)]
#[doc(hidden)]
pub mod on_load;
#[cfg(has_heap)]
#[doc(hidden)]
pub mod os;
#[cfg(has_heap)]
#[doc(hidden)]
mod pages;
#[cfg(has_heap)]
mod policy;
#[cfg(has_heap)]
mod records;
#[cfg(has_heap)]
#[doc(hidden)]
mod spans;
#[doc(hidden)]
pub mod sync;
#[cfg(has_heap)]
#[doc(hidden)]
mod thread_cache;

pub use global::figures::{Stats, ThreadStats};
pub use global::{
    Tensalloc, reset_peak, set_decay_time, set_huge_pages, set_limit, set_move_pages, set_reclaim,
    stats, thread_stats, trim,
};
pub use huge_pages::HugePages;

/// For this workspace's models, fuzzers and libraries. Anything here may change in any release, and
/// its safe functions may have preconditions that nothing checks.
#[doc(hidden)]
pub mod internal {
    #[cfg(has_heap)]
    pub use crate::global::internal as global;
    /// The heap as a value, and the layer that it stands on.
    #[cfg(has_heap)]
    pub mod heap {
        pub use crate::HugePages;
        pub use crate::geometry::{DIRECTORY, HUGE_PAGE, PAGE, REGION, SMALL_MAX, SPAN_BLOCKS};
        pub use crate::global::observer_slot::ObserverSlot;
        pub use crate::heap::{Clocks, Heap};
        pub use crate::os::{
            Backing, Blank, Extent, Kernel, MoveError, Os, Presence, Room, pointer,
        };
        pub use crate::os::{Errno, IS_POSIX_ONLY, intercept};
        pub use crate::pages::{Claim, HugePage, Page, Region, Run};
        pub use crate::policy::tuning::SPLITS_PER_COUNT;
        pub use crate::spans::{Class, Span};
        pub use crate::thread_cache::{Cache, Local, Reason, RunSlot};
    }
    #[cfg(tensalloc_count)]
    pub use crate::sync::counted::counts;
    #[cfg(tensalloc_loom)]
    pub use crate::sync::modelled::{bound_stale_reads, model_light_fences, print_steps};
    #[cfg(tensalloc_shuttle)]
    pub use crate::sync::scheduled::{Scheduler, set_scheduler};
}
