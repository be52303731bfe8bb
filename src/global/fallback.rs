//! Where the heap is not ported, every call goes to [`System`] and nothing is counted.

use std::alloc::System;

use super::Stats;

pub static ALLOCATOR: System = System;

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
