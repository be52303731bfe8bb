//! macOS, through POSIX alone: no huge pages, no page moving and no cgroups.

use super::{Backing, Extent, Kernel, MoveError, Os, Room};

/// macOS overcommits without bound, so its `malloc` refuses only what cannot be mapped.
pub fn machine_memory() -> usize {
    0
}

/// `MADV_DONTNEED` does not zero here. A fixed mapping does, and one that fails changes nothing.
pub unsafe fn purge(extent: Extent) -> bool {
    // SAFETY: the caller's contract.
    unsafe { Kernel.remap(extent) }
}

pub fn advise(_extent: Extent, _backing: Backing) -> bool {
    false
}

pub unsafe fn move_pages(_from: Extent, _to: usize) -> Result<(), MoveError> {
    Err(MoveError::Refused)
}

pub fn spare_mappings() -> usize {
    0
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

#[cfg(not(tensalloc_loom))]
pub fn name_thread(name: &core::ffi::CStr) {
    // SAFETY: `name` is terminated.
    unsafe { libc::pthread_setname_np(name.as_ptr()) };
}

#[cfg(not(tensalloc_loom))]
pub fn leave_descriptor_table() -> bool {
    false
}

#[cfg(not(tensalloc_loom))]
pub fn is_main_thread() -> bool {
    // SAFETY: no preconditions.
    unsafe { libc::pthread_main_np() == 1 }
}

/// POSIX has no futex, so the sleep lasts its time.
#[cfg(not(tensalloc_loom))]
pub fn sleep_unless_woken(_word: &crate::sync::AtomicU32, _seen: u32, time: core::time::Duration) {
    std::thread::sleep(time);
}

#[cfg(not(tensalloc_loom))]
pub fn wake(_word: &crate::sync::AtomicU32) {}
