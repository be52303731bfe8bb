//! The process's one heap, behind [`Tensalloc`].

mod fallback;

use core::alloc::{GlobalAlloc, Layout};

use fallback as backend;

/// The tensalloc heap, as a global allocator.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tensalloc;

impl Tensalloc {
    /// How many bytes the live block that starts at `block` can hold, or `None` if the address is
    /// not the heap's.
    pub fn usable_size(&self, block: *const u8) -> Option<usize> {
        backend::usable_size(block)
    }
}

// SAFETY: every method passes its contract on to the back end unchanged.
unsafe impl GlobalAlloc for Tensalloc {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { backend::ALLOCATOR.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { backend::ALLOCATOR.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { backend::ALLOCATOR.dealloc(block, layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { backend::ALLOCATOR.realloc(block, layout, new_size) }
    }
}

/// What the heap holds, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// In blocks that the program has not freed.
    pub live: usize,
    /// Free, and kept warm for reuse.
    pub cached: usize,
    /// Handed out or kept warm: what [`set_limit`] counts.
    pub resident: usize,
    /// The most that `resident` has been.
    pub peak: usize,
}

/// What the heap holds now.
pub fn stats() -> Stats {
    backend::stats()
}

/// Returns free memory to the kernel now, and says how many bytes.
pub fn trim() -> usize {
    backend::trim()
}

/// Caps the bytes handed out or kept warm; `None` lifts the cap.
pub fn set_limit(bytes: Option<usize>) {
    backend::set_limit(bytes);
}
