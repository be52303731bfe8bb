//! Notices a fork that ran no handlers, as `_Fork` and a raw `clone` do not.
//!
//! The process's id would not do. It also differs in a child of `vfork`, whose calls are to its
//! parent's heap and belong in its parent's trace.

use std::{io, ptr};

/// A byte on a page of its own, which Linux clears in every copy of the address space.
pub struct ForkMark(*mut u8);

impl ForkMark {
    pub fn new() -> io::Result<Self> {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: a new mapping at an address of the kernel's choice, which only this value uses.
        unsafe {
            let page = libc::mmap(ptr::null_mut(), 1, access, flags, -1, 0);
            if page == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            #[cfg(target_os = "linux")]
            libc::madvise(page, 1, libc::MADV_WIPEONFORK);
            page.cast::<u8>().write(1);
            Ok(Self(page.cast()))
        }
    }

    /// Whether this is known to be a child's copy.
    pub fn is_copy(&self) -> bool {
        // SAFETY: the page is this value's, and no thread writes it.
        unsafe { self.0.read_volatile() == 0 }
    }
}

impl Drop for ForkMark {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's.
        unsafe { libc::munmap(self.0.cast(), 1) };
    }
}
