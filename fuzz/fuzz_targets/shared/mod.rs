//! What the targets for shared memory have in common.
//!
//! They run both sides in one process, and forge segments of up to 512 KiB. Forks, killed processes and
//! races are left to `cargo test --test shared` and loom. A failure can leave its run's folder,
//! `/dev/shm/tensalloc-fuzz-*`.

#![allow(dead_code, reason = "each target uses a part")]

pub mod forged;
pub mod input;
pub mod model;
pub mod process;
mod segment;
