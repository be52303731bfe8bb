//! The kernel's names for this process and its threads.

use super::syscall::syscall;
use crate::os::Errno;

/// Bits in a process or thread id. The kernel uses at most 22.
const ID_BITS: u32 = 24;

pub fn process_id() -> usize {
    // SAFETY: no preconditions.
    unsafe { syscall!(SYS_getpid) }.unwrap_or(0)
}

pub fn thread_id() -> usize {
    // SAFETY: no preconditions.
    unsafe { syscall!(SYS_gettid) }.unwrap_or(0)
}

/// The process id above the thread id.
pub fn current_thread() -> u64 {
    (process_id() << ID_BITS | thread_id()) as u64
}

pub fn has_exited(thread: u64) -> bool {
    // A thread named before a fork is not in this process, yet its copy may be running here.
    (thread >> ID_BITS) as usize == process_id() && is_gone(thread as usize % (1 << ID_BITS))
}

/// Whether this process certainly has no thread with this id.
pub fn is_gone(thread_id: usize) -> bool {
    // SAFETY: signal 0 only asks whether the thread exists.
    let asked = unsafe { syscall!(SYS_tgkill, process_id(), thread_id, 0) };
    asked == Err(Errno(libc::ESRCH))
}

/// Takes Linux 4.14. A process must register before its first use.
pub fn fence_all_threads() -> bool {
    // SAFETY: the commands take no pointer.
    let membarrier =
        |command: libc::c_int| unsafe { syscall!(SYS_membarrier, command, 0, 0) }.is_ok();
    let fence = || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    fence() || membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) && fence()
}
