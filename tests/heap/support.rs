//! Shorthands for tests that have one thread and expect their requests to be granted.

use std::alloc::Layout;

use tensalloc::internal::heap::{Heap, PAGE};

use crate::model::caller::{self, Block, Caller};
use crate::model::fake::{FakeOs, HUGE_PAGE_BYTES, Machine};

pub fn heap_on(machine: Machine) -> Heap<FakeOs> {
    Heap::new(FakeOs::new(0, PAGE, machine))
}

pub fn check(heap: &Heap<FakeOs>, live: &[Block]) {
    // SAFETY: only this thread has the heap now.
    unsafe { caller::check(heap, live) };
}

/// Exactly `count` frames.
pub fn frames(count: usize) -> Layout {
    Layout::from_size_align(count * HUGE_PAGE_BYTES, HUGE_PAGE_BYTES).unwrap()
}

pub fn bytes(size: usize) -> Layout {
    Layout::array::<u8>(size).unwrap()
}

impl Caller<'_> {
    pub fn take(self, count: usize, layout: Layout) -> Vec<Block> {
        (0..count).map(|_| self.alloc(layout, false).expect("a request was refused")).collect()
    }

    pub fn free_all(self, blocks: impl IntoIterator<Item = Block>) {
        blocks.into_iter().for_each(|block| self.free(block));
    }

    /// Frees the blocks whose index `pick` chooses, and returns the rest.
    pub fn free_some(self, blocks: Vec<Block>, pick: impl Fn(usize) -> bool) -> Vec<Block> {
        let (freed, kept): (Vec<_>, Vec<_>) =
            blocks.into_iter().enumerate().partition(|(index, _)| pick(*index));
        self.free_all(freed.into_iter().map(|(_, block)| block));
        kept.into_iter().map(|(_, block)| block).collect()
    }
}
