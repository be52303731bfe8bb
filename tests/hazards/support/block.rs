//! A block that checks the heap's promises about it.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::hint::black_box;
use std::ptr::NonNull;
use std::slice;
use std::sync::atomic::{Ordering, compiler_fence};

use super::{KIB, MIB, PAGE, measure};
use crate::HEAP;

thread_local! {
    static IN_HEAP: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a block's call to the heap, for a signal handler to ask.
pub fn in_heap() -> bool {
    IN_HEAP.get()
}

/// Makes a call to the heap that the compiler can neither remove nor see through.
fn call<T>(body: impl FnOnce() -> T) -> T {
    IN_HEAP.set(true);
    // These two fences pair with a signal handler on this thread.
    compiler_fence(Ordering::SeqCst);
    let result = black_box(body());
    compiler_fence(Ordering::SeqCst);
    IN_HEAP.set(false);
    result
}

/// How much of a block carries its pattern.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Touch {
    /// None of it: the block stays as the heap gave it.
    Nothing,
    /// Its head and its last byte.
    Ends,
    /// Those, and a byte in every page, which makes all of it resident.
    Pages,
}

/// An aligned block with a pattern of its own, which is verified on resizing and on drop.
pub struct Block {
    start: NonNull<u8>,
    layout: Layout,
    touch: Touch,
    seed: usize,
}

// SAFETY: a block owns its bytes, and any thread may free it.
unsafe impl Send for Block {}

impl Block {
    /// A block that is resident throughout.
    #[track_caller]
    pub fn written(size: usize) -> Self {
        Self::new(size, Touch::Pages)
    }

    #[track_caller]
    pub fn new(size: usize, touch: Touch) -> Self {
        Self::try_new(layout(size, 1), touch).expect("the heap returned null")
    }

    pub fn try_new(layout: Layout, touch: Touch) -> Option<Self> {
        // SAFETY: `layout` makes no empty layouts.
        let mut block = Self::adopt(call(|| unsafe { HEAP.alloc(layout) }), layout)?;
        block.stamp(touch);
        Some(block)
    }

    /// A zeroed block, every byte of which is checked unless it is to stay untouched.
    pub fn try_zeroed(layout: Layout, touch: Touch) -> Option<Self> {
        static ZEROS: [u8; 16 * KIB] = [0; 16 * KIB];
        // SAFETY: `layout` makes no empty layouts.
        let mut block = Self::adopt(call(|| unsafe { HEAP.alloc_zeroed(layout) }), layout)?;
        if touch != Touch::Nothing {
            // SAFETY: the block is live, and the heap has initialised it.
            let bytes = unsafe { slice::from_raw_parts(block.start(), layout.size()) };
            let zero = bytes.chunks(ZEROS.len()).all(|chunk| *chunk == ZEROS[..chunk.len()]);
            assert!(zero, "the zeroed block at {:p} is dirty: {layout:?}", block.start);
        }
        block.stamp(touch);
        Some(block)
    }

    fn adopt(start: *mut u8, layout: Layout) -> Option<Self> {
        let start = NonNull::new(start)?;
        assert!(start.addr().get() % layout.align() == 0, "{start:p} is misaligned for {layout:?}");
        Some(Self { start, layout, touch: Touch::Nothing, seed: 0 })
    }

    /// Reallocates, and says whether the heap agreed. Either way the contents must survive.
    #[must_use]
    pub fn try_resize(&mut self, size: usize) -> bool {
        let (old, new) = (self.layout, layout(size, self.layout.align()));
        // SAFETY: the block is live with layout `old`, and `new` is a valid layout.
        let start = call(|| unsafe { HEAP.realloc(self.start(), old, size) });
        let Some(start) = NonNull::new(start) else {
            self.verify();
            return false;
        };
        assert!(start.addr().get() % new.align() == 0, "{start:p} is misaligned for {new:?}");
        self.start = start;
        self.verify_up_to(size);
        self.layout = new;
        self.stamp(self.touch);
        true
    }

    #[track_caller]
    pub fn resize(&mut self, size: usize) {
        assert!(self.try_resize(size), "realloc to {size} bytes returned null");
    }

    pub fn start(&self) -> *mut u8 {
        self.start.as_ptr()
    }

    pub fn size(&self) -> usize {
        self.layout.size()
    }

    /// How many of its bytes are resident.
    pub fn warm(&self) -> usize {
        measure::warm(self.start(), self.size())
    }

    /// Writes a new pattern.
    pub fn stamp(&mut self, touch: Touch) {
        self.touch = touch;
        self.seed = self.start.addr().get() ^ self.size().rotate_left(32);
        // SAFETY: every probe is inside the block.
        self.probes(|offset, byte| unsafe { self.start.add(offset).write_volatile(byte) });
    }

    pub fn verify(&self) {
        self.verify_up_to(self.size());
    }

    fn verify_up_to(&self, len: usize) {
        self.probes(|offset, byte| {
            // SAFETY: the probe was written, and is inside the block as it is now.
            let kept = offset >= len || unsafe { self.start.add(offset).read_volatile() } == byte;
            assert!(kept, "byte {offset} at {:p} changed: {:?}", self.start, self.layout);
        });
    }

    /// Visits each offset that carries the pattern, with its byte, which is never zero.
    fn probes(&self, mut visit: impl FnMut(usize, u8)) {
        const HEAD: usize = 64;
        let mut probe = |offset: usize| {
            let hash = (self.seed ^ offset).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            visit(offset, (hash >> 56) as u8 | 1);
        };
        if self.touch != Touch::Nothing {
            (0..self.size().min(HEAD)).step_by(8).for_each(&mut probe);
            probe(self.size() - 1);
        }
        if self.touch == Touch::Pages {
            (PAGE..self.size()).step_by(PAGE).for_each(probe);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.verify();
        // SAFETY: the block is live with this layout, and is not used again.
        call(|| unsafe { HEAP.dealloc(self.start(), self.layout) });
    }
}

/// A layout that is not empty.
pub fn layout(size: usize, align: usize) -> Layout {
    assert!(size > 0);
    Layout::from_size_align(size, align).unwrap()
}

/// `total` bytes, written, in blocks of `size`.
pub fn written(total: usize, size: usize) -> Vec<Block> {
    (0..total / size).map(|_| Block::written(size)).collect()
}

/// The size of [`large_heap`].
pub const LARGE_HEAP: usize = 256 * MIB;

/// Enough written tensors that the heap should turn to huge pages and start its reclaimer.
pub fn large_heap() -> Vec<Block> {
    written(LARGE_HEAP, 8 * MIB)
}

/// Live blocks with warm holes between them, `total` bytes in all, and no hole over 8 MiB.
pub fn heap_with_holes(total: usize) -> Vec<Block> {
    let mut blocks = written(total, 8 * MIB);
    blocks.sort_by_key(Block::start);
    blocks.into_iter().step_by(2).collect()
}
