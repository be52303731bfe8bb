//! The part of a storage that all its references point to.

use core::alloc::{GlobalAlloc, Layout};
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use super::counts::{Counts, Left, Writers};
use super::memory::Memory;
use super::{Allocator, Error, Stream, out_of_memory};
use crate::Tensalloc;
use crate::sync::UnsafeCell;

/// Aligned as `malloc` aligns, since its address stands for an empty storage in C.
#[repr(align(16))]
pub struct Header {
    pub counts: Counts,
    pub writers: Writers,
    /// Read through any strong reference, changed through a unique one, dropped with the last.
    pub memory: UnsafeCell<ManuallyDrop<Memory>>,
}

const LAYOUT: Layout = Layout::new::<Header>();

impl Header {
    /// A header with one strong reference.
    #[inline]
    pub fn create(memory: Memory) -> Result<NonNull<Self>, Error> {
        let allocate = || Tensalloc.allocate(LAYOUT, &Stream::DEFAULT);
        let block = out_of_memory::retrying(&Tensalloc, LAYOUT.size(), &Stream::DEFAULT, allocate)?;
        let header = block.start().cast::<Self>();
        // SAFETY: the block is new and has a header's layout.
        unsafe {
            header.write(Self {
                counts: Counts::new(),
                writers: Writers::new(),
                memory: UnsafeCell::new(ManuallyDrop::new(memory)),
            });
        }
        Ok(header)
    }

    /// Drops the memory, and the header too unless weak references are `left`.
    ///
    /// # Safety
    ///
    /// The caller dropped the last strong reference, which gave `left`.
    #[inline(never)]
    pub unsafe fn release(header: NonNull<Self>, left: Left) {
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
            header
                .as_ref()
                .memory
                .with_mut(|memory| ManuallyDrop::drop(&mut *memory))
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
    #[inline]
    unsafe fn free(header: NonNull<Self>) {
        // SAFETY: `create` took the header from the heap with this layout.
        unsafe {
            // Freeing is a write, and loom must check it as one.
            header.as_ref().memory.with_mut(|_| ());
            Tensalloc.dealloc(header.as_ptr().cast(), LAYOUT);
        }
    }
}
