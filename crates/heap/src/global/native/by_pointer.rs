//! The process's heap for callers that free by pointer alone. No call here changes `errno`.
//!
//! A block from these calls goes back only through them, and one from `Tensalloc` never does.

use core::alloc::Layout;
use core::marker::PhantomData;
use core::ptr;

use super::thread::{self, Slot, ThreadLocal};
use super::{HEAP, Route, allocating, freeing, resizing, route, sampling};
use crate::os::process::keeping_errno;
use crate::os::{pointer, unlikely};

/// A block of `size` bytes, or null if there is no memory or `align` is no power of two. Size 0 is
/// served as size 1.
#[inline]
pub fn allocate(size: usize, align: usize) -> *mut u8 {
    ByPointer::<ThreadLocal>::allocate(size, align)
}

/// As [`allocate`], and the `size` bytes are zeros.
#[inline]
pub fn allocate_zeroed(size: usize, align: usize) -> *mut u8 {
    ByPointer::<ThreadLocal>::allocate_zeroed(size, align)
}

/// Frees `block`, unless it is null. A pointer that is seen to be no live block ends the process.
///
/// # Safety
///
/// `block` is null or a live block from this module, which is not used again.
#[inline]
pub unsafe fn free(block: *mut u8) {
    // SAFETY: the caller's contract.
    unsafe { ByPointer::<ThreadLocal>::free(block) }
}

/// Gives `block` a new size and alignment, and keeps as many of its usable bytes as fit. After null
/// the block is as it was. A null `block` is allocated.
///
/// # Safety
///
/// `block` is null or a live block from this module. After success only the result is used.
#[inline]
pub unsafe fn reallocate(block: *mut u8, size: usize, align: usize) -> *mut u8 {
    // SAFETY: the caller's contract.
    unsafe { ByPointer::<ThreadLocal>::reallocate(block, size, align) }
}

/// The same calls, for a library that keeps each thread's pointer in `S`.
pub struct ByPointer<S>(PhantomData<S>);

// They are `extern "C"` for the preloaded library's table. The slow paths are too, so that nothing
// can unwind out of them and a fast path can end by jumping there.
impl<S: Slot> ByPointer<S> {
    /// The fast path of [`allocate`].
    #[inline]
    pub fn try_allocate(size: usize, align: usize) -> Option<*mut u8> {
        let local = align.is_power_of_two().then(thread::fast::<S>)?;
        local.try_alloc_of(local.fast_class_for(size, align)?).map(pointer)
    }

    /// See [`allocate`].
    #[inline]
    pub extern "C" fn allocate(size: usize, align: usize) -> *mut u8 {
        Self::try_allocate(size, align).unwrap_or_else(|| {
            unlikely();
            Self::allocate_slowly(size, align, false)
        })
    }

    /// See [`allocate_zeroed`].
    #[inline]
    pub extern "C" fn allocate_zeroed(size: usize, align: usize) -> *mut u8 {
        let Some(block) = Self::try_allocate(size, align) else {
            unlikely();
            return Self::allocate_slowly(size, align, true);
        };
        // SAFETY: the block is new and holds `size` bytes.
        unsafe { block.write_bytes(0, size) };
        block
    }

    /// # Safety
    ///
    /// See [`free`].
    #[inline]
    pub unsafe extern "C" fn free(block: *mut u8) {
        // SAFETY: the caller's contract.
        unsafe {
            if !thread::fast::<S>().try_free_by_pointer(block.addr()) {
                unlikely();
                if !block.is_null() {
                    Self::free_slowly(block);
                }
            }
        }
    }

    /// # Safety
    ///
    /// See [`reallocate`].
    #[inline]
    pub unsafe extern "C" fn reallocate(block: *mut u8, size: usize, align: usize) -> *mut u8 {
        if block.is_null() {
            return Self::allocate(size, align);
        }
        let local = thread::fast::<S>();
        if align.is_power_of_two()
            && let Some(old) = local.fast_class_at(block.addr())
            && let Some(class) = local.fast_class_for(size, align)
        {
            if class == old {
                return block;
            }
            if let Some(new) = local.try_alloc_of(class).map(pointer) {
                // SAFETY: the caller's contract, and each block holds the bytes that are copied.
                unsafe {
                    new.copy_from_nonoverlapping(block, old.size().min(size));
                    Self::free(block);
                }
                return new;
            }
        }
        // SAFETY: the caller's contract.
        unsafe { Self::reallocate_slowly(block, size, align) }
    }

    /// All of [`allocate`] or [`allocate_zeroed`] but the fast path.
    #[inline(never)]
    pub extern "C" fn allocate_slowly(size: usize, align: usize, zeroed: bool) -> *mut u8 {
        let Some(layout) = layout(size, align) else {
            return ptr::null_mut();
        };
        keeping_errno(|| match route::<S>(ptr::null()) {
            Route::Own(local) => allocating(
                local,
                layout,
                #[inline(always)]
                move || HEAP.by_pointer(local).alloc(layout, zeroed),
            ),
            Route::Preloaded(table) => table.allocate(layout, zeroed),
        })
    }

    #[inline(never)]
    unsafe extern "C" fn free_slowly(block: *mut u8) {
        let local = thread::fast::<S>();
        // SAFETY: the contract of `free`, and a thread whose free passes the screen has one.
        unsafe {
            if !(HEAP.by_pointer(thread::existing::<S>()).try_free_elsewhere(block.addr())
                || sampling::passes_screen(local, block.addr())
                    && local.try_free_screened_by_pointer(block.addr()))
            {
                Self::free_routed(block);
            }
        }
    }

    /// Apart, so that a free that ends above needs no large stack frame.
    #[inline(never)]
    unsafe extern "C" fn free_routed(block: *mut u8) {
        keeping_errno(|| match route::<S>(block) {
            Route::Own(local) => {
                // SAFETY: the contract of `free`.
                freeing(
                    local,
                    block,
                    #[inline(always)]
                    move || unsafe { HEAP.by_pointer(local).free(block.addr()) },
                );
            }
            // SAFETY: as above.
            Route::Preloaded(table) => unsafe { (table.free)(block) },
        });
    }

    #[inline(never)]
    unsafe extern "C" fn reallocate_slowly(block: *mut u8, size: usize, align: usize) -> *mut u8 {
        let Some(layout) = layout(size, align) else {
            return ptr::null_mut();
        };
        keeping_errno(|| match route::<S>(block) {
            Route::Own(local) => {
                let old_size = || HEAP.usable_size(block.addr()).unwrap_or(0);
                // SAFETY: the contract of `reallocate`.
                let resize = || unsafe { HEAP.by_pointer(local).realloc(block.addr(), layout) };
                resizing(local, block, old_size, layout, resize)
            }
            // SAFETY: as above.
            Route::Preloaded(table) => unsafe { (table.reallocate)(block, size, align) },
        })
    }
}

#[inline]
fn layout(size: usize, align: usize) -> Option<Layout> {
    Layout::from_size_align(size.max(1), align).ok()
}
