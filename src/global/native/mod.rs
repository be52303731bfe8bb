//! The process's heap: the fast paths inline, and everything else behind one call each.

mod hooks;
mod observe;
mod settings;
mod thread;

use core::alloc::{GlobalAlloc, Layout};
use core::ptr;

pub use observe::observe;

use super::Stats;
use crate::heap::Heap;
use crate::os::{Kernel, pointer};

// SAFETY: a new heap is blank but for its `Os`, and `Kernel` has no bytes.
static HEAP: Heap<Kernel> = unsafe { core::mem::zeroed() };

pub struct Allocator;

/// Tells the compiler to lay out the branch that calls this as the one not taken. The slow paths
/// are not `#[cold]` themselves, because every large block goes through them.
#[cold]
#[inline]
fn unlikely() {}

// SAFETY: the heap hands out each block once, at its layout, and never unwinds.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(block) = thread::fast().try_alloc(layout) else {
            unlikely();
            return alloc_slowly(layout, false);
        };
        pointer(block)
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        let Some(block) = thread::fast().try_alloc(layout).map(pointer) else {
            unlikely();
            return alloc_slowly(layout, true);
        };
        // SAFETY: the block is new and holds `layout`.
        unsafe { block.write_bytes(0, layout.size()) };
        block
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe {
            if !thread::fast().try_free(block.addr(), layout) {
                unlikely();
                free_slowly(block, layout);
            }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let local = thread::fast();
        // SAFETY: by the caller's contract the new layout is valid, and `block` holds the old one.
        unsafe {
            let new_layout = Layout::from_size_align_unchecked(size, layout.align());
            if let Some(class) = local.fast_class(layout) {
                if local.fast_class(new_layout) == Some(class) {
                    return block;
                }
                if let Some(new) = local.try_alloc(new_layout).map(pointer) {
                    new.copy_from_nonoverlapping(block, layout.size().min(size));
                    self.dealloc(block, layout);
                    return new;
                }
            }
            realloc_slowly(block, layout, size)
        }
    }
}

#[inline(never)]
fn alloc_slowly(layout: Layout, zeroed: bool) -> *mut u8 {
    let block = HEAP.alloc(thread::local(), layout, zeroed).map_or(ptr::null_mut(), pointer);
    if let Some(observer) = observe::current() {
        (observer.allocated)(block, layout.size());
    }
    hooks::start_reclaimer_if_due();
    block
}

/// # Safety
///
/// As for [`GlobalAlloc::dealloc`].
#[inline(never)]
unsafe fn free_slowly(block: *mut u8, layout: Layout) {
    if let Some(observer) = observe::current() {
        (observer.freeing)(block);
    }
    // SAFETY: the caller's contract.
    unsafe { HEAP.free(thread::local(), block.addr(), layout) }
}

/// # Safety
///
/// As for [`GlobalAlloc::realloc`].
#[inline(never)]
unsafe fn realloc_slowly(block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
    let observer = observe::current();
    if let Some(observer) = observer {
        (observer.freeing)(block);
    }
    // SAFETY: the caller's contract.
    let new = unsafe { HEAP.realloc(thread::local(), block.addr(), layout, size) }
        .map_or(ptr::null_mut(), pointer);
    if let Some(observer) = observer {
        (observer.allocated)(new, size);
        if new.is_null() {
            (observer.allocated)(block, layout.size());
        }
    }
    hooks::start_reclaimer_if_due();
    new
}

pub fn usable_size(block: *const u8) -> Option<usize> {
    HEAP.usable_size(block.addr())
}

pub fn stats() -> Stats {
    let usage = HEAP.usage();
    Stats {
        live: usage.live,
        cached: usage.resident - usage.live,
        resident: usage.resident,
        peak: usage.peak,
    }
}

pub fn trim() -> usize {
    HEAP.trim(thread::existing())
}

pub fn set_limit(bytes: Option<usize>) {
    HEAP.set_limit(thread::existing(), bytes);
}
