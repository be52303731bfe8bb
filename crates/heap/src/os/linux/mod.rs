//! Linux: purging, huge pages, page moving, and what `/proc` and `/sys` tell.

mod cgroup;
mod file;
mod pages;

pub use cgroup::room;
pub use pages::{advise, move_pages, purge};

use super::caller::last_error;

/// The kernel's default `vm.max_map_count`.
const DEFAULT_MAX_MAPPINGS: usize = 65_530;

/// RAM and swap in bytes: the largest request that heuristic overcommit grants.
pub fn machine_memory() -> usize {
    // SAFETY: `sysinfo` is plain integers, and stays zero if the call fails.
    let info = unsafe {
        let mut info: libc::sysinfo = core::mem::zeroed();
        libc::sysinfo(&mut info);
        info
    };
    ((info.totalram + info.totalswap) as usize).saturating_mul(info.mem_unit as usize)
}

/// What is left of half the limit. The other half is the program's.
pub fn spare_mappings() -> usize {
    let limit = file::number(&[b"/proc/sys/vm/max_map_count"]).unwrap_or(DEFAULT_MAX_MAPPINGS);
    let mut used = 0;
    match file::for_each_line(&[b"/proc/self/maps"], |_| used += 1) {
        Some(()) => (limit.min(DEFAULT_MAX_MAPPINGS) / 2).saturating_sub(used),
        None => 0,
    }
}

/// Bits in a process or thread id. The kernel uses at most 22.
const ID_BITS: u32 = 24;

/// The process id above the thread id.
pub fn current_thread() -> u64 {
    // SAFETY: no preconditions.
    let thread = unsafe { libc::syscall(libc::SYS_gettid) };
    u64::from(std::process::id()) << ID_BITS | u64::from(thread as u32)
}

pub fn has_exited(thread: u64) -> bool {
    let (process, thread) = ((thread >> ID_BITS) as u32, thread as u32 % (1 << ID_BITS));
    // A thread named before a fork is not in this process, yet its copy may be running here.
    process == std::process::id()
        // SAFETY: signal 0 only asks whether the thread exists.
        && unsafe { libc::syscall(libc::SYS_tgkill, process, thread, 0) } != 0
        && last_error() == libc::ESRCH
}

#[cfg(not(tensalloc_loom))]
pub fn name_thread(name: &core::ffi::CStr) {
    // SAFETY: `name` is terminated.
    unsafe { libc::prctl(libc::PR_SET_NAME, name.as_ptr()) };
}

/// Gives the calling thread an empty table of file descriptors of its own. It takes Linux 5.9.
#[cfg(not(tensalloc_loom))]
pub fn leave_descriptor_table() -> bool {
    const CLOSE_RANGE_UNSHARE: libc::c_uint = 2;
    // SAFETY: with this flag only the new table's copies are closed, or else the call does nothing.
    unsafe { libc::syscall(libc::SYS_close_range, 0, libc::c_uint::MAX, CLOSE_RANGE_UNSHARE) == 0 }
}

#[cfg(not(tensalloc_loom))]
pub fn is_main_thread() -> bool {
    // SAFETY: no preconditions.
    unsafe { libc::syscall(libc::SYS_gettid) == std::process::id().into() }
}

/// Sleeps for `time`, unless `word` no longer holds `seen` or until [`wake`] is called on it.
#[cfg(not(tensalloc_loom))]
pub fn sleep_unless_woken(word: &crate::sync::AtomicU32, seen: u32, time: core::time::Duration) {
    let limit = libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() };
    let wait = libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel only reads the word and the limit.
    let failed = unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), wait, seen, &limit) } != 0;
    if failed && !matches!(last_error(), libc::ETIMEDOUT | libc::EAGAIN | libc::EINTR) {
        std::thread::sleep(time);
    }
}

#[cfg(not(tensalloc_loom))]
pub fn wake(word: &crate::sync::AtomicU32) {
    let wake = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel only uses the word's address.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), wake, libc::c_int::MAX) };
}
