//! Arenas, record and replay, and defragmentation, through their public calls.

mod arena;
#[cfg(target_os = "linux")]
mod cuda;
mod defragment;
mod model;
mod replay;
mod streams;
mod support;
mod workers;
