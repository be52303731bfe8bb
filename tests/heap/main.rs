//! Private heaps on a fake operating system, with a fake clock.

#![cfg(any(target_os = "linux", target_os = "macos"))]

mod bound;
mod by_pointer;
mod limits;
mod metadata;
mod model;
mod moving;
mod pinned;
mod reclaim;
mod sequences;
mod stress;
mod support;
mod zeroed;
