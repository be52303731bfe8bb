//! Symbols of libraries that the process has loaded for itself.

use std::ffi::{CStr, c_void};
use std::mem;
use std::ptr::NonNull;

/// A library that was loaded already, and now stays so.
pub struct Library(NonNull<c_void>);

impl Library {
    /// Finds it even if it was loaded privately, as Python loads extensions.
    pub fn loaded(name: &CStr) -> Option<Self> {
        // SAFETY: `RTLD_NOLOAD` runs no constructor.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        NonNull::new(handle).map(Self)
    }

    /// The address of a symbol of the library, or of one that it needs.
    pub fn address(&self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is never closed.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }

    /// [`address`](Self::address), as a `T`.
    ///
    /// # Safety
    ///
    /// `T` is a pointer to what the symbol is.
    pub unsafe fn get<T>(&self, name: &CStr) -> Option<T> {
        // SAFETY: the caller's contract.
        self.address(name).map(|address| unsafe { mem::transmute_copy(&address) })
    }
}
