//! The reclaimer thread: starting it, and keeping it away while the program must be without it.

use core::ffi::c_void;
use core::ptr;
use core::time::Duration;
use std::thread::sleep;

use super::{HEAP, settings};
use crate::global::headcount::Headcount;
use crate::heap::Clocks;
use crate::os::process::Loader;
use crate::os::{Kernel, Os, process};
use crate::sync::{AtomicPtr, AtomicU32, Relaxed};

/// The process that the heap was started or forked in. Zero before the constructor.
static PROCESS: AtomicU32 = AtomicU32::new(0);

static HEADCOUNT: Headcount = Headcount::none();

/// The loader, if this heap is its `malloc`. Relaxed: it is libc's, and older than any of our code.
static LOADER: AtomicPtr<Loader> = AtomicPtr::new(ptr::null_mut());

/// How often a hold looks whether the thread has gone.
const POLL: Duration = Duration::from_micros(100);
/// Looks at a thread that has ended. A debugger can keep it listed, or its id may be another's by now.
const EXIT_POLLS: usize = 10_000;

/// Lets this process, which has no reclaimer yet, start one.
pub fn allow() {
    HEADCOUNT.clear();
    PROCESS.store(std::process::id(), Relaxed);
}

/// From now on, starts no thread while libraries are being loaded. The loader allocates with its
/// table of thread-local storage half extended, and `pthread_create` aborts if it finds it so.
pub fn mind_loader() {
    LOADER.store(Loader::find(), Relaxed);
}

/// Before the constructor, libc may not be ready and the settings are unread. In the child of a
/// `vfork`, a thread would die at `exec` and the parent would never know.
fn is_allowed() -> bool {
    PROCESS.load(Relaxed) == std::process::id()
}

/// Only allocation calls this: libc frees while it holds locks that `pthread_create` needs.
#[inline]
pub fn start_if_due() {
    if HEAP.reclaimer.is_due() {
        start();
    }
}

#[cold]
fn start() {
    // SAFETY: it is null or what `Loader::find` returned.
    let is_loading = unsafe { LOADER.load(Relaxed).as_ref() }.is_some_and(Loader::is_busy);
    if is_loading || !is_allowed() {
        return;
    }
    if settings::may_reclaim() {
        HEADCOUNT.start(&HEAP, || process::spawn(reclaim));
    } else {
        // So that it is not due again.
        HEAP.reclaimer.take_start();
    }
}

extern "C" fn reclaim(_: *mut c_void) -> *mut c_void {
    process::name_thread(c"tensalloc");
    // A long purge must not keep the program's own threads from their CPU.
    process::leave_real_time();
    let clocks = || Clocks { now: process::now(), cpu: process::cpu_time_of_others() };
    let mut watch = HEAP.watch(clocks());
    // A program may close or replace any descriptor, trusting that no other thread opens one.
    watch.sees_cgroup = process::leave_descriptor_table();
    while let Some(pause) = HEAP.tick(&mut watch, clocks())
        && HEADCOUNT.rest(&HEAP, |word, seen| process::sleep_unless_woken(word, seen, pause))
    {}
    HEADCOUNT.end(Kernel.current_thread(), await_exit);
    ptr::null_mut()
}

fn await_exit(thread: u64) {
    (0..EXIT_POLLS).take_while(|_| !Kernel.has_exited(thread)).for_each(|_| sleep(POLL));
}

/// Returns once the kernel no longer counts a reclaimer among the process's threads.
fn hold() {
    process::uncancelled(|| HEADCOUNT.hold(process::wake, || sleep(POLL), await_exit));
}

/// Runs `call` while the process has no thread of the heap's. Only `call` changes `errno`.
pub fn without_reclaimer<T>(call: impl FnOnce() -> T) -> T {
    if !is_allowed() {
        return call();
    }
    process::keeping_errno(hold);
    let result = call();
    HEADCOUNT.release();
    process::keeping_errno(start_if_due);
    result
}

/// Called by each exiting thread that has a cache.
///
/// Once the main thread has left by `pthread_exit`, the process ends with its last thread. That must
/// not be the reclaimer, which may never end, and has no descriptors for `exit` to flush streams to.
pub fn on_thread_exit() {
    if process::is_main_thread() && is_allowed() {
        hold();
    }
}
