//! Shared memory, between real processes.

#![cfg(target_os = "linux")]

mod channel;
mod files;
mod format;
mod kill;
mod limits;
mod named;
mod parcels;
mod reclaim;
mod recycle;
mod support;
