//! Where the boxes, vectors and strings of a library for C or Python live.
//!
//! Rust aborts when one of those is refused. They come from the program's malloc, so that a limit on
//! the heap fails a call and never aborts one. Under the preloaded library the limit covers malloc
//! too, and a record that it refuses gets pages of its own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;

/// No platform has smaller pages.
const PAGE: usize = 4096;

/// The global allocator of `libtensalloc.so`, the preloaded library and the Python extension.
#[derive(Debug)]
pub struct Records;

/// Kept in a byte after each record.
#[derive(Clone, Copy)]
#[repr(u8)]
enum Source {
    Malloc,
    Kernel,
}

fn with_source(record: Layout) -> Option<Layout> {
    Some(record.extend(Layout::new::<Source>()).ok()?.0)
}

#[cold]
fn map(layout: Layout) -> Option<*mut u8> {
    if layout.align() > PAGE {
        return None;
    }
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: a new mapping replaces nothing.
    let start = unsafe { libc::mmap(ptr::null_mut(), layout.size(), access, kind, -1, 0) };
    (start != libc::MAP_FAILED).then_some(start.cast())
}

fn allocate(record: Layout) -> Option<*mut u8> {
    let whole = with_source(record)?;
    // SAFETY: the size is not zero.
    let (start, source) = match unsafe { System.alloc(whole) } {
        start if start.is_null() => (map(whole)?, Source::Kernel),
        start => (start, Source::Malloc),
    };
    // SAFETY: `whole` has that byte.
    unsafe { start.add(record.size()).cast::<Source>().write(source) };
    Some(start)
}

// SAFETY: each record is new memory of at least its layout, and goes back to where it came from.
unsafe impl GlobalAlloc for Records {
    unsafe fn alloc(&self, record: Layout) -> *mut u8 {
        allocate(record).unwrap_or(ptr::null_mut())
    }

    unsafe fn dealloc(&self, start: *mut u8, record: Layout) {
        // SAFETY: `allocate` made this layout, took it from the source, and wrote that.
        unsafe {
            let whole = with_source(record).unwrap_unchecked();
            match start.add(record.size()).cast::<Source>().read() {
                Source::Malloc => System.dealloc(start, whole),
                Source::Kernel => _ = libc::munmap(start.cast(), whole.size()),
            }
        }
    }
}
