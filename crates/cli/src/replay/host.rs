//! Performs a trace's calls on this process's heap.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::ptr::NonNull;

use tensalloc::Tensalloc;

use crate::memory;

/// What tensor libraries ask for.
const ALIGNMENT: usize = 64;

/// Not zero, which a kernel or hypervisor could merge away.
const FILL: u8 = 0xA5;

/// An allocation, or with no `bytes` a free.
#[derive(Clone, Copy)]
pub struct Call {
    pub slot: usize,
    pub bytes: Option<u64>,
    pub line: u64,
}

pub struct Host {
    /// By slot. A block of no bytes takes no memory, and stays `None`.
    blocks: Vec<Option<Block>>,
    capacity: Option<u64>,
    /// The heap's limit between batches.
    ceiling: Option<u64>,
}

impl Host {
    pub fn new(capacity: Option<u64>, ceiling: Option<u64>) -> Self {
        Self { blocks: Vec::new(), capacity, ceiling }
    }

    /// Makes room for `batch`'s slots, so that performing it allocates nothing but its blocks.
    pub fn prepare(&mut self, batch: &[Call]) {
        let slots = batch.iter().map(|call| call.slot + 1).fold(self.blocks.len(), usize::max);
        self.blocks.resize_with(slots, || None);
    }

    /// Performs the calls, up to the first that the heap refuses.
    pub fn perform(&mut self, batch: &[Call]) -> Result<(), Call> {
        // Only here, so that the refusal is of a block, whose line the message can name.
        memory::limit_heap(self.capacity);
        let outcome = batch.iter().try_for_each(|&call| {
            self.blocks[call.slot] = match call.bytes {
                None | Some(0) => None,
                Some(bytes) => Some(Block::written(bytes).ok_or(call)?),
            };
            Ok(())
        });
        memory::limit_heap(self.ceiling);
        outcome
    }

    /// Frees the live blocks, and returns their bytes.
    pub fn finish(self) -> u64 {
        self.blocks.iter().flatten().map(|block| block.bytes as u64).sum()
    }
}

struct Block {
    start: NonNull<u8>,
    bytes: usize,
}

impl Block {
    /// Allocates a block and writes all of it. `None` if that fails or `bytes` is 0.
    fn written(bytes: u64) -> Option<Self> {
        let bytes = usize::try_from(bytes).ok().filter(|&bytes| bytes > 0)?;
        let layout = Layout::from_size_align(bytes, ALIGNMENT).ok()?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { Tensalloc.alloc(layout) })?;
        // SAFETY: the new block holds `bytes`.
        unsafe { start.write_bytes(FILL, bytes) };
        Some(Self { start: black_box(start), bytes })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `written` checked this layout, and allocated the block with it.
        unsafe {
            let layout = Layout::from_size_align_unchecked(self.bytes, ALIGNMENT);
            Tensalloc.dealloc(self.start.as_ptr(), layout);
        }
    }
}
