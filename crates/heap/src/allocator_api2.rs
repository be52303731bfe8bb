//! The heap as the allocator of one collection, whatever the global allocator is.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use crate::Tensalloc;

type Bytes = Option<NonNull<[u8]>>;

/// Exactly the size asked for: the heap takes a block's class from the layout that frees it.
#[inline]
fn exactly(start: *mut u8, layout: Layout) -> Bytes {
    NonNull::new(ptr::slice_from_raw_parts_mut(start, layout.size()))
}

#[inline]
fn allocate(layout: Layout, zeroed: bool) -> Bytes {
    let start = match (layout.size(), zeroed) {
        (0, _) => ptr::without_provenance_mut(layout.align()),
        // SAFETY: the size is not zero.
        (_, true) => unsafe { Tensalloc.alloc_zeroed(layout) },
        // SAFETY: as above.
        (_, false) => unsafe { Tensalloc.alloc(layout) },
    };
    exactly(start, layout)
}

/// # Safety
///
/// This module made `block` with `layout`, and nothing will use it again.
#[inline]
unsafe fn deallocate(block: NonNull<u8>, layout: Layout) {
    if layout.size() != 0 {
        // SAFETY: the caller's contract; a block with a size is the heap's.
        unsafe { Tensalloc.dealloc(block.as_ptr(), layout) }
    }
}

/// # Safety
///
/// This module made `block` with the layout `old`, and on success nothing will use it again.
unsafe fn resize(block: NonNull<u8>, old: Layout, new: Layout) -> Bytes {
    if old.align() == new.align() && old.size() != 0 && new.size() != 0 {
        // SAFETY: the block is the heap's, and `new` shows the size to be valid at this alignment.
        return exactly(unsafe { Tensalloc.realloc(block.as_ptr(), old, new.size()) }, new);
    }
    let moved = allocate(new, false)?;
    // SAFETY: two distinct blocks that each hold the bytes copied; the caller gives up the old one.
    unsafe {
        block.copy_to_nonoverlapping(moved.cast(), old.size().min(new.size()));
        deallocate(block, old);
    }
    Some(moved)
}

/// The two versions of the crate have the same trait, as two distinct ones.
macro_rules! implement {
    ($($api:ident),+) => {$(const _: () = {
        use $api::alloc::{AllocError, Allocator};

        type Allocated = Result<NonNull<[u8]>, AllocError>;

        // SAFETY: blocks belong to the process's one heap, so every copy of `Tensalloc` is the same
        // allocator, and none takes blocks with it when dropped.
        unsafe impl Allocator for Tensalloc {
            #[inline]
            fn allocate(&self, layout: Layout) -> Allocated {
                allocate(layout, false).ok_or(AllocError)
            }

            #[inline]
            fn allocate_zeroed(&self, layout: Layout) -> Allocated {
                allocate(layout, true).ok_or(AllocError)
            }

            #[inline]
            unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
                // SAFETY: the caller's contract.
                unsafe { deallocate(block, layout) }
            }

            unsafe fn grow(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
                // SAFETY: the caller's contract.
                unsafe { resize(block, old, new) }.ok_or(AllocError)
            }

            unsafe fn shrink(&self, block: NonNull<u8>, old: Layout, new: Layout) -> Allocated {
                // SAFETY: the caller's contract.
                unsafe { resize(block, old, new) }.ok_or(AllocError)
            }
        }
    };)+};
}

implement!(allocator_api2, allocator_api2_02);
