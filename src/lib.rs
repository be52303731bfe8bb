//! A lock-free allocator for multithreaded tensor workloads, and a counted [`Storage`] to build tensors on.
//!
//! # The heap
//!
//! Big buffers stay warm while the program is busy, however their shapes vary, and go back to the kernel
//! within 10 seconds of its going idle. There is nothing to tune.
//!
//! ```
//! #[global_allocator]
//! static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;
//!
//! let activations = vec![0.5f32; 1 << 20];
//! println!("{} MiB live", tensalloc::stats().live >> 20);
//! ```
//!
//! The heap runs on 64-bit Linux and macOS, on x86 and Arm, though it has been tested only on Linux.
//! Elsewhere [`Tensalloc`] passes every call to the system's allocator. It is not hardened, and must not
//! be called from a signal handler. The crate `tensalloc-heap` is the same heap with nothing else.
//!
//! # Storage
//!
//! A [`Storage`] is a counted range of aligned bytes on the host or a GPU, with views and copy-on-write. It
//! works under any global allocator, needs no `unsafe`, and valgrind and AddressSanitizer see its blocks.
//!
//! ```
//! use tensalloc::Storage;
//!
//! // Written once, with no zeroing first. The writer can be split among threads.
//! let mut weights = Storage::builder().write_with(4, |mut all| all.write_iter([0.5f32; 4]))?;
//!
//! let row = weights.view(..8)?; // shares the bytes
//! weights.make_mut::<f32>()?[0] = 1.0; // copies them first, because `row` exists
//! assert_eq!(row.as_slice::<f32>()?, [0.5, 0.5]);
//! # Ok::<(), tensalloc::storage::Error>(())
//! ```
//!
//! | Module | What it has |
//! |---|---|
//! | [`storage`] | Everything around [`Storage`]: parallel writes, appending, mapped files, allocators |
//! | [`host`] | Allocators that fill, pad, cache, or bind to a NUMA node |
//! | [`shared`] | Storages that several processes share. Linux only |
//! | [`profile`] | Every allocation as an event, and traces of them |
//!
//! The package's example `tensor_library` is a small library that is built on it.
//!
//! # Features
//!
//! None is on by default, and none needs a C compiler. The crate builds on Rust 1.88 or later.
//!
//! | Feature | What it adds | Where |
//! |---|---|---|
//! | `cuda` | Stream-ordered GPU pools, typed buffers for cudarc 0.19, pinned memory | [`cuda`] |
//! | `plan` | Static plans, arenas that record and replay a step, defragmentation | [`plan`] |
//! | `sampler` | A sampling profiler that names the lines that hold memory | [`profile::sampler`] |
//! | `dlpack` | DLPack tensors in and out, through dlpark 0.10 | [`adapters`] |
//! | `ndarray` | Storages as ndarray 0.17 views, and arrays as storages | [`adapters`] |
//! | `bytes` | Storages as `Bytes`, and back | [`adapters`] |
//! | `allocator-api2` | That crate's `Allocator` for [`Tensalloc`] | [`adapters`] |
//!
//! # Settings
//!
//! Each variable is read once, when the program is loaded. Its call overrides it at any time.
//!
//! | Variable | Call | Values | Default | Effect |
//! |---|---|---|---|---|
//! | `TENSALLOC_LIMIT` | [`set_limit`] | Bytes, such as `512M` or `1.5GiB` | None | Caps what the heap holds |
//! | `TENSALLOC_DECAY_TIME` | [`set_decay_time`] | Seconds, or `never` | `10` | How soon unused memory goes back |
//! | `TENSALLOC_HUGE_PAGES` | [`set_huge_pages`] | `auto`, `never`, `always` | `auto` | When to ask for huge pages |
//! | `TENSALLOC_MOVE_PAGES` | [`set_move_pages`] | `on`, `off` | `on` | Whether idle pages are moved under new blocks |
//! | `TENSALLOC_RECLAIM` | [`set_reclaim`] | `on`, `off` | `on` | Whether a thread gives unused memory back; if not, call [`trim`] |
//! | `TENSALLOC_RECORD` | [`profile::start_recording`] | A path | None | Records every call as a trace |
//!
//! # Types that share a name
//!
//! Import the module, and write `cuda::Pool` or `shared::Pool`.
//!
//! | Name | In | It is |
//! |---|---|---|
//! | `Pool` | [`cuda`] | One GPU's memory |
//! | | [`shared`] | Host memory that other processes can map |
//! | `Buffer` | [`cuda`] | A GPU's storage as typed elements |
//! | | [`plan`] | A size and a lifetime for the planner to place. It holds no memory |
//! | `Scope` | [`storage`](storage::Scope) | A thread's choice of allocator for new storages |
//! | | [`profile`](profile::Scope) | A tag on a thread's events |
//! | `Block` | [`storage`](storage::Block) | What an allocator hands out |
//! | | [`profile`](profile::Block) | The record of an allocation in an event |
//! | `Writer` | [`storage`](storage::Writer) | Elements that have yet to be written |
//! | | [`profile::trace`](profile::trace::Writer) | What writes a trace file |
//!
#![cfg_attr(feature = "cuda", doc = "[`cuda`]: cuda")]
#![cfg_attr(not(feature = "cuda"), doc = "[`cuda`]: #features")]
#![cfg_attr(feature = "plan", doc = "[`plan`]: plan")]
#![cfg_attr(not(feature = "plan"), doc = "[`plan`]: #features")]
#![cfg_attr(target_os = "linux", doc = "[`shared`]: shared")]
#![cfg_attr(not(target_os = "linux"), doc = "[`shared`]: #storage")]
// Marks each item with the feature or the platform that it needs.
#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg_attr(
    any(tensalloc_loom, tensalloc_shuttle),
    allow(clippy::modulo_one, reason = "the models shrink tables to one entry")
)]

pub mod adapters;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
pub mod host;
mod interpreter;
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

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

/// For this workspace's models, fuzzers and libraries. Anything here may change in any release, and
/// its safe functions may have preconditions that nothing checks.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "cuda")]
    pub mod cuda {
        pub use crate::cuda::internal::*;
    }
    pub mod interpreter {
        pub use crate::interpreter::*;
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
