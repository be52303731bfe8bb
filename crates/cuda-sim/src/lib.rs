//! A stand-in for the CUDA driver, for tests.
//!
//! The crate builds `libcuda_sim.so`, which cudarc loads in place of `libcuda.so`. It runs streams
//! in a seeded random order, checks that every access is ordered with those it conflicts with, and
//! fails calls on request. `docs/cuda-sim.md` is its manual.
//!
//! The items here control that library from Rust. They reach it only through its C symbols, so a
//! process holds one simulator, the one that cudarc talks to.
//!
//! Device memory has contents but no backing: a fill of 80 GiB is one entry in a table.
//!
//! ```
//! use cuda_sim::{Config, Failure, Sim};
//!
//! let sim = Sim::new(Config::default());
//! let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
//! sim.fail(Failure::of("cuMemAllocAsync").nth(1));
//! assert!(stream.alloc_zeros::<u8>(64).is_err());
//! assert_eq!(stream.clone_dtoh(&stream.alloc_zeros::<u8>(2)?)?, [0, 0]);
//! sim.assert_clean();
//! # Ok::<(), cudarc::driver::DriverError>(())
//! ```
#![cfg(target_os = "linux")]

// A call passes from `exports` (the C symbols) through `process` (counts, failures, the lock and
// threads) to `model` (the devices). `client` is the Rust side of the control symbols.
mod client;
mod config;
mod exports;
mod failure;
mod model;
mod process;
mod status;
mod violation;

pub use client::{Address, Sim, Stats, library, link_dir};
pub use config::{Config, Schedule};
pub use failure::Failure;
pub use violation::{Kind, Violation};

/// A module with the four kernels that the simulator knows: `fill`, `check`, `copy` and `spin`.
pub const PTX: &str = include_str!("../../cli/src/gpu/kernels.ptx");
