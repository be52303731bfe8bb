//! Where the heap is not ported, every call goes to [`System`](std::alloc::System), uncounted.

pub use std::alloc::System as Allocator;

use super::{Observer, Stats};

pub fn usable_size(_block: *const u8) -> Option<usize> {
    None
}

pub fn stats() -> Stats {
    Stats::default()
}

pub fn trim() -> usize {
    0
}

pub fn set_limit(_bytes: Option<usize>) {}

pub fn observe(_observer: Option<&'static Observer>) {}
