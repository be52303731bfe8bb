//! The part of a storage that all its references point to.

use core::alloc::{GlobalAlloc, Layout};
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use super::counts::{Counts, Left, Writers};
use super::memory::Memory;
use super::{Error, out_of_memory, plain};
use crate::Tensalloc;
use crate::sync::UnsafeCell;

/// Aligned as a block is: a small one may follow it, and its address stands for an empty one in C.
#[repr(align(64))]
pub struct Header {
    pub counts: Counts,
    pub writers: Writers,
    /// How many bytes were allocated after the header, for an embedded block.
    tail: u16,
    /// Read through any strong reference, changed through a unique one, dropped with the last.
    pub memory: UnsafeCell<ManuallyDrop<Memory>>,
}

// A third cache line would slow every storage's creation.
const _: () = assert!(cfg!(tensalloc_loom) || size_of::<Header>() <= 128);

impl Header {
    #[inline]
    pub fn layout(tail: u16) -> Layout {
        let size = size_of::<Self>() + usize::from(tail);
        Layout::from_size_align(size, align_of::<Self>()).expect("the size is small")
    }

    /// A header with one strong reference.
    #[inline]
    pub fn new(memory: Memory, tail: u16) -> Self {
        Self {
            counts: Counts::new(),
            writers: Writers::new(),
            tail,
            memory: UnsafeCell::new(ManuallyDrop::new(memory)),
        }
    }

    /// [`new`](Self::new), on the heap.
    pub fn create(memory: Memory) -> Result<NonNull<Self>, Error> {
        let block = out_of_memory::heap_block(Self::layout(0))?;
        let header = block.start().cast::<Self>();
        // SAFETY: the block is new and has a header's layout.
        unsafe { header.write(Self::new(memory, 0)) };
        Ok(header)
    }

    /// Drops the memory, and the header too unless weak references are `left`.
    ///
    /// # Safety
    ///
    /// The caller dropped the last strong reference, which gave `left`.
    #[inline(never)]
    pub unsafe fn release(header: NonNull<Self>, left: Left) {
        // SAFETY: the caller's contract. An embedded block has nothing to drop, and is older than any
        // running profiler.
        unsafe {
            if left == Left::Nothing
                && header.as_ref().memory.with(|memory| (*memory).is_embedded())
            {
                Self::free(header);
            } else {
                Self::release_block(header, left);
            }
        }
    }

    /// # Safety
    ///
    /// As for `release`.
    #[inline(never)]
    unsafe fn release_block(header: NonNull<Self>, left: Left) {
        /// Lets go of the header even if an owner's `drop` panics.
        struct Finish(NonNull<Header>, Left);

        impl Drop for Finish {
            #[inline]
            fn drop(&mut self) {
                // SAFETY: no reference is left, or we hold the weak one of the strong references.
                unsafe {
                    match self.1 {
                        Left::Nothing => Header::free(self.0),
                        _ => Header::drop_weak(self.0),
                    }
                }
            }
        }

        let _finish = Finish(header, left);
        // SAFETY: only strong references use the memory, and none exists or can be made.
        unsafe {
            header.as_ref().memory.with_mut(|memory| {
                if !plain::release(&*memory) {
                    ManuallyDrop::drop(&mut *memory)
                }
            })
        }
    }

    /// # Safety
    ///
    /// The caller gives up a weak reference.
    pub unsafe fn drop_weak(header: NonNull<Self>) {
        // SAFETY: the reference keeps the header alive up to the subtraction.
        unsafe {
            if (*header.as_ptr()).counts.drop_weak() {
                Self::free(header);
            }
        }
    }

    /// # Safety
    ///
    /// No reference is left, and the memory has been dropped.
    #[inline(never)]
    unsafe fn free(header: NonNull<Self>) {
        // SAFETY: the header came from the heap, with this layout.
        unsafe {
            // Freeing is a write, and loom must check it as one.
            header.as_ref().memory.with_mut(|_| ());
            Tensalloc.dealloc(header.as_ptr().cast(), Self::layout(header.as_ref().tail));
        }
    }
}
