//! A global allocator that a test can stall, exhaust or watch, on one thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr;

thread_local! {
    static GRANT: Cell<fn() -> bool> = const { Cell::new(|| true) };
    /// The bytes that this thread has allocated, less those that it has freed.
    pub static HELD: Cell<isize> = const { Cell::new(0) };
}

#[global_allocator]
static GLOBAL: Asking = Asking;

struct Asking;

// SAFETY: every block is `System`'s.
unsafe impl GlobalAlloc for Asking {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if GRANT.get()() {
            HELD.set(HELD.get().wrapping_add_unsigned(layout.size()));
            // SAFETY: the caller's contract.
            unsafe { System.alloc(layout) }
        } else {
            ptr::null_mut()
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HELD.set(HELD.get().wrapping_sub_unsigned(layout.size()));
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs `body`, each of whose allocations succeeds only if `grant` says so.
pub fn asking<R>(grant: fn() -> bool, body: impl FnOnce() -> R) -> R {
    let before = GRANT.replace(grant);
    let result = body();
    GRANT.set(before);
    result
}
