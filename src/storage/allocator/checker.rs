//! Memory checkers, which see only the blocks of their own `malloc`.
//!
//! valgrind's memcheck and the sanitizers replace `malloc` with one that knows each block's size to the
//! byte, where an ordinary one rounds up. That is how they are told, whoever built the program and
//! however. Under one, storages take their blocks and headers from [`System`], one allocation each.
//! Profilers such as callgrind leave `malloc` alone, and so measure the heap.

use core::alloc::{GlobalAlloc, Layout};
// Not `crate::sync`: the value is decided once, and orders nothing.
use core::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::alloc::System;

use crate::Tensalloc;

const ABSENT: u8 = 0;
const PRESENT: u8 = 1;
const UNKNOWN: u8 = 2;

static CHECKER: AtomicU8 = AtomicU8::new(if cfg!(any(tensalloc_loom, tensalloc_tsan)) {
    // Loom's models must take the same steps in every run, and `scripts/tsan.sh` is there to test the heap.
    ABSENT
} else if cfg!(tensalloc_shuttle) {
    // Shuttle's threads take turns on one real thread, and would share that thread's cache in the heap.
    PRESENT
} else {
    UNKNOWN
});

/// Whether the process is known to have no checker. It is false until [`HostHeap`] has been used.
#[inline]
pub fn is_ruled_out() -> bool {
    CHECKER.load(Relaxed) == ABSENT
}

#[cold]
fn is_present() -> bool {
    let decide = |state| {
        (state == UNKNOWN).then(|| if size_of_one_byte() == Some(1) { PRESENT } else { ABSENT })
    };
    // The first answer stands, since each block must go back where it came from.
    _ = CHECKER.fetch_update(Relaxed, Relaxed, decide);
    !is_ruled_out()
}

/// What `malloc` says that a block of one byte holds. musl is not asked, since it never rounds up.
fn size_of_one_byte() -> Option<usize> {
    #[cfg(all(target_os = "macos", not(miri)))]
    use libc::malloc_size as usable_size;
    #[cfg(all(target_os = "linux", target_env = "gnu", not(miri)))]
    use libc::malloc_usable_size as usable_size;

    #[cfg(all(any(target_os = "macos", all(target_os = "linux", target_env = "gnu")), not(miri)))]
    // SAFETY: both calls accept null, and the block is freed once.
    unsafe {
        let block = libc::malloc(1);
        let size = usable_size(block);
        libc::free(block);
        return Some(size);
    }
    #[allow(unreachable_code, reason = "reached on other targets")]
    None
}

/// The heap, or [`System`] under a checker.
pub struct HostHeap;

macro_rules! route {
    ($method:ident($($argument:expr),*)) => {
        if is_ruled_out() || !is_present() {
            Tensalloc.$method($($argument),*)
        } else {
            System.$method($($argument),*)
        }
    };
}

// SAFETY: every call of the process goes to the same one of two allocators.
unsafe impl GlobalAlloc for HostHeap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { route!(alloc(layout)) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { route!(alloc_zeroed(layout)) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { route!(dealloc(block, layout)) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { route!(realloc(block, layout, size)) }
    }
}
