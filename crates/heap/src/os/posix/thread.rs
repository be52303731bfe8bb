//! The reclaimer's thread, as a pthread. Here the heap is never libc's `malloc`, so none of libc's
//! locks is held when it is started.

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ptr;
use core::time::Duration;
pub use std::thread::sleep;

pub use crate::os::caller::clock;
use crate::os::caller::keeping_errno;
use crate::os::intercept::{self, Call};
use crate::sync::AtomicU32;

/// Whether libc counts the thread among the program's, and so waits for it at `pthread_exit`.
pub const IS_PTHREAD: bool = true;

/// What the new thread knows about itself. POSIX gives all threads the same privileges.
pub struct Thread;

impl Thread {
    pub fn may_open_files(&self) -> bool {
        false
    }

    pub fn is_outdated(&self) -> bool {
        false
    }

    pub fn longest_pause(&self) -> Duration {
        Duration::MAX
    }
}

pub fn init() {}

pub fn note_fork() {}

/// POSIX makes no process without the fork handlers.
pub fn is_unnoted_fork() -> bool {
    false
}

pub fn process_id() -> usize {
    std::process::id() as usize
}

/// Runs `call` with every signal blocked, unless they cannot be. A new thread inherits that.
pub fn without_signals(call: impl FnOnce()) {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is initialised by the call that first takes it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        if libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr()) == 0 {
            call();
            libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        }
    }
}

/// Starts a detached thread that runs `main`.
pub fn spawn(main: fn(&Thread)) -> bool {
    extern "C" fn run(main: *mut c_void) -> *mut c_void {
        // SAFETY: the name is terminated, and `spawn` passed such a function.
        unsafe {
            #[cfg(target_os = "macos")]
            libc::pthread_setname_np(c"tensalloc".as_ptr());
            #[cfg(target_os = "linux")]
            libc::pthread_setname_np(libc::pthread_self(), c"tensalloc".as_ptr());
            core::mem::transmute::<*mut c_void, fn(&Thread)>(main)(&Thread);
        }
        ptr::null_mut()
    }
    let mut thread = MaybeUninit::uninit();
    // SAFETY: `thread` is initialised if the first call succeeds.
    intercept::before(Call::StartThread).is_ok()
        && keeping_errno(|| unsafe {
            libc::pthread_create(thread.as_mut_ptr(), ptr::null(), run, main as *mut c_void) == 0
                && libc::pthread_detach(thread.assume_init()) == 0
        })
}

/// POSIX has no futex, so the sleep lasts its time.
pub fn sleep_unless_woken(_word: &AtomicU32, _seen: u32, time: Duration) {
    sleep(time);
}

pub fn wake(_word: &AtomicU32) {}

pub fn is_main() -> bool {
    // SAFETY: no preconditions.
    unsafe {
        #[cfg(target_os = "macos")]
        return libc::pthread_main_np() == 1;
        #[cfg(target_os = "linux")]
        return libc::syscall(libc::SYS_gettid) == libc::getpid().into();
    }
}

/// POSIX cannot count threads.
pub fn count() -> usize {
    0
}
