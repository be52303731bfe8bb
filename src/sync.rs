//! Atomics and cells: the standard library's, or loom's under `--cfg tensalloc_loom`.
//!
//! Every protocol takes its atomics from here, so that loom checks the code that ships.

#![allow(unused_imports, reason = "each platform uses its own subset")]

#[cfg(not(tensalloc_loom))]
pub use core::sync::atomic::{
    AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence,
};
#[cfg(tensalloc_loom)]
pub use loom::sync::atomic::{
    AtomicBool, AtomicIsize, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize, fence,
};

pub use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
