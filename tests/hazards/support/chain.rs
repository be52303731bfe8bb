//! Millions of blocks with no bookkeeping beside them.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::{mem, ptr};

use super::PAGE;
use super::block::layout;
use crate::HEAP;

/// Resident blocks of one size, each of which holds the address of the one before.
pub struct Chain {
    last: *mut u8,
    len: usize,
    layout: Layout,
}

// SAFETY: a chain owns its blocks, and any thread may free them.
unsafe impl Send for Chain {}

impl Chain {
    /// `total` bytes in blocks of `size`.
    #[track_caller]
    pub fn fill(total: usize, size: usize) -> Self {
        let chain = Self::fill_until_null(total, size);
        assert_eq!(chain.len, total / size, "the heap ran out of {size}-byte blocks");
        chain
    }

    /// As many blocks of `size` as the heap gives, up to `most` bytes.
    pub fn fill_until_null(most: usize, size: usize) -> Self {
        let mut chain = Self::empty(size);
        while chain.len < most / size {
            // SAFETY: the layout is not empty.
            let block = black_box(unsafe { HEAP.alloc(chain.layout) });
            if block.is_null() {
                break;
            }
            let mut offset = size;
            while offset > 0 {
                // SAFETY: the byte is inside the block.
                unsafe { block.add(offset - 1).write_volatile(1) };
                offset = offset.saturating_sub(PAGE);
            }
            chain.push(block);
        }
        chain
    }

    fn empty(size: usize) -> Self {
        assert!(size > size_of::<*mut u8>());
        Self { last: ptr::null_mut(), len: 0, layout: layout(size, align_of::<*mut u8>()) }
    }

    pub fn bytes(&self) -> usize {
        self.len * self.layout.size()
    }

    /// Frees all but one block in `period`.
    pub fn keep_one_in(&mut self, period: usize) {
        let mut all = mem::replace(self, Self::empty(self.layout.size()));
        while let Some(block) = all.pop() {
            if all.len.is_multiple_of(period) {
                self.push(block);
            } else {
                // SAFETY: the block is live with this layout, and in no chain.
                unsafe { HEAP.dealloc(block, self.layout) };
            }
        }
    }

    fn push(&mut self, block: *mut u8) {
        // SAFETY: the block is live, and is large enough and aligned for a pointer.
        unsafe { block.cast::<*mut u8>().write(self.last) };
        (self.last, self.len) = (block, self.len + 1);
    }

    fn pop(&mut self) -> Option<*mut u8> {
        assert_eq!(self.last.is_null(), self.len == 0, "a live block lost its link");
        self.len = self.len.checked_sub(1)?;
        let block = self.last;
        // SAFETY: the block is live. `push` wrote its link, and `fill_until_null` its last byte.
        unsafe {
            assert_eq!(block.add(self.layout.size() - 1).read(), 1, "a live block changed");
            self.last = block.cast::<*mut u8>().read();
        }
        Some(block)
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        while let Some(block) = self.pop() {
            // SAFETY: the block is live with this layout, and in no chain.
            unsafe { HEAP.dealloc(block, self.layout) };
        }
    }
}
