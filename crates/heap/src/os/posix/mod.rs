//! POSIX calls alone, for macOS: no huge pages, no page moving and no cgroups.
//!
//! The `posix-only` feature puts this back end on Linux too, where the tests can run it.

#[cfg(not(tensalloc_loom))]
pub mod thread;

use super::caller::keeping_errno;
use super::{Backing, Extent, MoveError, Room, mapping, pointer};

/// Every call here goes through libc, on threads that libc knows, so a hook needs no care.
pub mod hooks {
    pub fn init(_shield: &'static crate::os::Shield) {}

    pub fn allow_release() -> bool {
        true
    }

    pub fn are_present() -> bool {
        false
    }
}

/// # Safety
///
/// With `MAP_FIXED`, the caller owns the range.
pub unsafe fn mmap(addr: usize, len: usize, flags: libc::c_int) -> Option<usize> {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the caller's contract.
    let mapped =
        keeping_errno(|| unsafe { libc::mmap(pointer(addr).cast(), len, access, flags, -1, 0) });
    (mapped != libc::MAP_FAILED).then(|| mapped.expose_provenance())
}

/// # Safety
///
/// The caller owns `extent`, and does not use it again.
pub unsafe fn munmap(extent: Extent) {
    // SAFETY: the caller's contract.
    keeping_errno(|| unsafe { libc::munmap(pointer(extent.addr).cast(), extent.len) });
}
pub use munmap as unmap;

pub unsafe fn resize(_extent: Extent, _len: usize) -> Option<usize> {
    None
}

/// POSIX does not tell, so every big request is put to the kernel.
pub fn machine_memory() -> usize {
    0
}

/// POSIX has no advice that zeroes pages. A fixed mapping does, and one that fails changes nothing.
pub unsafe fn purge(extent: Extent) -> bool {
    // SAFETY: the caller's contract.
    unsafe { mapping::replace(extent) }
}

pub fn advise(_extent: Extent, _backing: Backing) -> bool {
    false
}

pub unsafe fn move_pages(_from: Extent, _to: usize) -> Result<(), MoveError> {
    Err(MoveError::Refused)
}

/// POSIX has no mark that keeps pages from a child.
pub fn is_mapped(_extent: Extent) -> bool {
    true
}

/// POSIX puts no limit on mappings.
pub fn spare_mappings() -> usize {
    isize::MAX as usize
}

pub fn address_limit() -> Option<usize> {
    let mut limits = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: the call writes only to `limits`.
    keeping_errno(|| unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limits) });
    (limits.rlim_cur != libc::RLIM_INFINITY).then_some(limits.rlim_cur as usize)
}

pub fn room() -> Option<Room> {
    None
}

pub fn current_thread() -> u64 {
    // SAFETY: no preconditions.
    unsafe { libc::pthread_self() as u64 }
}

/// POSIX has no way to ask about a thread that may be gone.
pub fn has_exited(_thread: u64) -> bool {
    false
}
