//! The malloc family. Where C and POSIX leave a choice, each function does what glibc's does.
//!
//! Blocks are aligned to 16. Size 0 gives a block of its own, but resizing to 0 frees. Failure gives
//! null and `ENOMEM`, and success leaves `errno` alone. An odd alignment is rounded or refused as the
//! installed glibc does it. All the bytes that `malloc_usable_size` reports may be used, and `realloc`
//! keeps them.

use core::ffi::c_int;
use core::ptr;

use tensalloc::internal::global;

use crate::{Heap, InitialExec};

/// The alignment of every block, however small: that of `max_align_t`.
pub const ALIGN: usize = 16;

/// Exports a function under each of several names. glibc has most of these twice, and programs that
/// wrap `malloc` call the `__libc_` one.
macro_rules! export {
    ($(fn [$($name:ident),+] $arguments:tt -> $result:ty $body:block)+) => {$($(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name $arguments -> $result $body
    )+)+};
}
pub(crate) use export;

#[cold]
fn fail(code: c_int) -> *mut u8 {
    // SAFETY: it is this thread's `errno`.
    unsafe { libc::__errno_location().write(code) };
    ptr::null_mut()
}

#[inline]
fn or_no_memory(block: *mut u8) -> *mut u8 {
    if block.is_null() { fail(libc::ENOMEM) } else { block }
}

#[inline(always)]
fn allocate(size: usize, align: usize) -> *mut u8 {
    /// Apart, so that the fast path needs no stack frame.
    #[inline(never)]
    extern "C" fn slowly(size: usize, align: usize) -> *mut u8 {
        crate::deep_bind::redirect_once();
        or_no_memory(Heap::allocate_slowly(size, align, false))
    }
    Heap::try_allocate(size, align).unwrap_or_else(|| slowly(size, align))
}

/// An alignment that is no power of two is rounded up to one.
#[inline]
fn allocate_aligned(size: usize, align: usize) -> *mut u8 {
    match align.max(ALIGN).checked_next_power_of_two() {
        Some(align) => allocate(size, align),
        None => fail(libc::EINVAL),
    }
}

/// # Safety
///
/// As for C's `realloc`.
#[inline]
unsafe fn reallocate(block: *mut u8, size: usize) -> *mut u8 {
    // SAFETY: the caller's contract.
    unsafe {
        if size == 0 && !block.is_null() {
            Heap::free(block);
            return ptr::null_mut();
        }
        or_no_memory(Heap::reallocate(block, size, ALIGN))
    }
}

pub fn page_size() -> usize {
    // SAFETY: no preconditions.
    unsafe { libc::getauxval(libc::AT_PAGESZ) as usize }
}

export! {
    fn [malloc, __libc_malloc](size: usize) -> *mut u8 {
        allocate(size, ALIGN)
    }

    fn [calloc, __libc_calloc](count: usize, size: usize) -> *mut u8 {
        // A product that overflows is refused as any other size that is too large.
        or_no_memory(Heap::allocate_zeroed(count.saturating_mul(size), ALIGN))
    }

    fn [realloc, __libc_realloc](block: *mut u8, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { reallocate(block, size) }
    }

    fn [reallocarray, __libc_reallocarray](block: *mut u8, count: usize, size: usize) -> *mut u8 {
        // SAFETY: the caller's contract.
        unsafe { reallocate(block, count.saturating_mul(size)) }
    }

    // C23's sized calls take further arguments, which the page map makes needless.
    fn [free, __libc_free, cfree, free_sized, free_aligned_sized](block: *mut u8) -> () {
        // SAFETY: the caller's contract.
        unsafe { Heap::free(block) }
    }

    fn [memalign, __libc_memalign](align: usize, size: usize) -> *mut u8 {
        allocate_aligned(size, align)
    }

    fn [aligned_alloc](align: usize, size: usize) -> *mut u8 {
        if align.is_power_of_two() || !crate::runtime::is_glibc_at_least(2, 38) {
            allocate_aligned(size, align)
        } else {
            fail(libc::EINVAL)
        }
    }

    fn [posix_memalign](out: *mut *mut u8, align: usize, size: usize) -> c_int {
        if !align.is_power_of_two() || align < size_of::<*mut u8>() {
            return libc::EINVAL;
        }
        let block = Heap::allocate(size, align.max(ALIGN));
        if block.is_null() {
            return libc::ENOMEM;
        }
        // SAFETY: the caller's contract.
        unsafe { out.write(block) };
        0
    }

    fn [valloc, __libc_valloc](size: usize) -> *mut u8 {
        allocate(size, page_size())
    }

    fn [pvalloc, __libc_pvalloc](size: usize) -> *mut u8 {
        let page = page_size();
        allocate(size.checked_next_multiple_of(page).unwrap_or(usize::MAX), page)
    }

    fn [malloc_usable_size](block: *const u8) -> usize {
        global::usable_size(block).unwrap_or(0)
    }

    fn [malloc_trim](_pad: usize) -> c_int {
        (global::trim_own::<InitialExec>() > 0).into()
    }
}
