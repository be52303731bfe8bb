//! Anonymous mappings that the program has not seen yet.

// Not `crate::sync`: the page size is a fact about the machine, and orders nothing.
use core::sync::atomic::{self, Ordering::Relaxed};

use super::intercept::{self, Call};
use super::{Extent, native};

/// Anonymous memory that the heuristic overcommit check leaves alone. Otherwise the heap's mappings
/// could merge into one that is larger than the machine, and `fork` would refuse to copy it.
const UNRESERVED: libc::c_int = libc::MAP_NORESERVE;

/// The kernel's page size. Only the first call asks libc, and it is never the reclaimer's.
pub fn page_size() -> usize {
    static SIZE: atomic::AtomicUsize = atomic::AtomicUsize::new(0);
    if SIZE.load(Relaxed) == 0 {
        // SAFETY: no preconditions.
        SIZE.store(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize, Relaxed);
    }
    SIZE.load(Relaxed)
}

/// # Safety
///
/// With `MAP_FIXED`, the caller owns the range.
unsafe fn mmap(addr: usize, len: usize, flags: libc::c_int) -> Option<Extent> {
    intercept::before(Call::Map).ok()?;
    // SAFETY: the caller's contract.
    let addr = unsafe { native::mmap(addr, len, flags | libc::MAP_PRIVATE | libc::MAP_ANON) }?;
    let _ = intercept::before(Call::Mapped(Extent { addr, len }));
    Some(Extent { addr, len })
}

/// Maps zeros over `extent`.
///
/// # Safety
///
/// The caller owns `extent`.
pub unsafe fn replace(extent: Extent) -> bool {
    // SAFETY: the caller's contract.
    unsafe { mmap(extent.addr, extent.len, UNRESERVED | libc::MAP_FIXED) }.is_some()
}

/// A mapping that is unmapped again unless it is kept.
pub struct Mapping(pub Extent);

impl Mapping {
    pub fn new(len: usize) -> Option<Self> {
        Self::near(0, len, UNRESERVED)
    }

    /// One that the kernel checks against its overcommit policy, as it does glibc's.
    pub fn reserved(len: usize) -> Option<Self> {
        Self::near(0, len, 0)
    }

    /// Exactly `extent`, unless something is there.
    pub fn at(extent: Extent) -> Option<Self> {
        Self::near(extent.addr, extent.len, UNRESERVED).filter(|mapping| mapping.0 == extent)
    }

    fn near(hint: usize, len: usize, flags: libc::c_int) -> Option<Self> {
        // SAFETY: a hint replaces nothing.
        unsafe { mmap(hint, len, flags) }.map(Self)
    }

    pub fn keep(self) -> usize {
        core::mem::ManuallyDrop::new(self).0.addr
    }

    /// Keeps the first `len` bytes that start at a multiple of `align`.
    pub fn keep_aligned(self, len: usize, align: usize) -> usize {
        let end = self.0.addr + self.0.len;
        let start = self.keep();
        let addr = start.next_multiple_of(align);
        drop(Self(Extent { addr: start, len: addr - start }));
        drop(Self(Extent { addr: addr + len, len: end - (addr + len) }));
        addr
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.0.len > 0 && intercept::before(Call::Unmap).is_ok() {
            // SAFETY: `self` owns the range.
            unsafe { native::munmap(self.0) }
        }
    }
}
