//! `libtensalloc_preload.so`: tensalloc as the `malloc` and `operator new` of any program.
//!
//! ```sh
//! LD_PRELOAD=libtensalloc_preload.so program
//! ```
//!
//! It stands in for glibc's allocator, on x86-64 and aarch64. For other targets it is empty.
//!
//! Its calls work before `main`, in fork handlers and after `exit`. Each module says what it replaces.

#![cfg(all(
    target_os = "linux",
    target_env = "gnu",
    target_pointer_width = "64",
    any(target_arch = "x86_64", target_arch = "aarch64"),
    not(any(miri, tensalloc_loom))
))]

mod cxx;
mod deep_bind;
mod guards;
mod info;
mod malloc;
mod mmap;
mod runtime;
mod slot;

use tensalloc::internal::global::{ByPointer, Controls, Records, Table};
use tensalloc::internal::profile::{recorder, sampler};

use crate::slot::InitialExec;

type Heap = ByPointer<InitialExec>;

/// A recording must be able to start and stop when the heap is full.
#[global_allocator]
static RECORDS: Records = Records;

/// Each copy of the crate looks for this at load. Ours then starts the heap, and the others use it.
#[unsafe(export_name = "tensalloc_preloaded_heap_v1")]
static TABLE: Table = Table::new::<InitialExec>(recorder::CALLS);

#[unsafe(export_name = "tensalloc_preloaded_controls_v1")]
static CONTROLS: Controls = Controls::new::<InitialExec>();

#[unsafe(export_name = "tensalloc_preloaded_sampler_v1")]
static SAMPLER: sampler::Calls = sampler::own_calls();
