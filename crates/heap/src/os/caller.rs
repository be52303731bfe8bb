//! What the heap must not disturb in the thread that calls it: `errno`, and a request to cancel.

/// Runs `call`, and then puts `errno` back as it was.
#[inline]
pub fn keeping_errno<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: no preconditions.
    #[cfg(target_os = "linux")]
    let errno = unsafe { libc::__errno_location() };
    // SAFETY: as above.
    #[cfg(target_os = "macos")]
    let errno = unsafe { libc::__error() };
    // SAFETY: it is this thread's, and lasts as long as the thread.
    let saved = unsafe { errno.read() };
    let result = call();
    // SAFETY: as above.
    unsafe { errno.write(saved) };
    result
}

/// Runs `call`, in which a request to cancel the thread waits: nothing may unwind out of the heap.
pub fn uncancelled<T>(call: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        fn pthread_setcancelstate(state: libc::c_int, old: *mut libc::c_int) -> libc::c_int;
    }
    const DISABLE: libc::c_int = if cfg!(target_os = "macos") { 0 } else { 1 };
    let mut before = 0;
    // SAFETY: `before` is writable.
    unsafe { pthread_setcancelstate(DISABLE, &mut before) };
    let result = call();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(before, &mut before) };
    result
}

/// Why the calling thread's last system call failed.
pub fn last_error() -> libc::c_int {
    errno::errno().0
}

/// Reads a clock through libc. A failure reads as zero.
#[cfg(not(tensalloc_loom))]
pub fn clock(id: libc::clockid_t) -> core::time::Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable.
    unsafe { libc::clock_gettime(id, &mut time) };
    core::time::Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
