//! The reclaimer thread: starting it, and keeping it away while the program must be without it.

use core::ffi::c_void;
use core::ptr;
use core::time::Duration;
use std::thread::sleep;

use super::{HEAP, settings};
use crate::heap::Clocks;
use crate::os::{Kernel, Os, process};
use crate::sync::{Acquire, AtomicU32, AtomicU64, Relaxed, Release};

/// The process that the heap was started or forked in. Zero before the constructor.
static PROCESS: AtomicU32 = AtomicU32::new(0);

/// Bits 0..8: reclaimers that are starting, running or ending. Bits 8..32: holds, which end them and
/// let none start. One word, so that a start and a hold cannot miss each other.
static COUNTS: AtomicU32 = AtomicU32::new(0);
const THREAD: u32 = 1;
const HOLD: u32 = 1 << 8;

/// The reclaimer that ended last, or zero.
static ENDED: AtomicU64 = AtomicU64::new(0);

/// How often a hold looks whether the thread has gone.
const POLL: Duration = Duration::from_micros(100);
/// Looks at a thread that has ended. A debugger can keep it listed, or its id may be another's by now.
const EXIT_POLLS: usize = 10_000;

/// Lets this process, which has no reclaimer yet, start one.
pub fn allow() {
    COUNTS.store(0, Relaxed);
    ENDED.store(0, Relaxed);
    PROCESS.store(std::process::id(), Relaxed);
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
    if COUNTS.load(Relaxed) >= HOLD || !is_allowed() || !HEAP.reclaimer.take_start() {
        return;
    }
    if !settings::may_reclaim() {
        return;
    }
    if COUNTS.fetch_add(THREAD, Relaxed) >= HOLD {
        HEAP.note_interruption();
    } else if process::spawn(reclaim) {
        return;
    } else {
        HEAP.note_failed_start();
    }
    COUNTS.fetch_sub(THREAD, Relaxed);
}

extern "C" fn reclaim(_: *mut c_void) -> *mut c_void {
    process::name_thread(c"tensalloc");
    let clocks = || Clocks { now: process::now(), cpu: process::cpu_time_of_others() };
    let mut watch = HEAP.watch(clocks());
    // A program may close or replace any descriptor, trusting that no other thread opens one.
    watch.sees_cgroup = process::leave_descriptor_table();
    while let Some(pause) = HEAP.tick(&mut watch, clocks()) {
        let counts = COUNTS.load(Relaxed);
        if counts >= HOLD {
            HEAP.note_interruption();
            break;
        }
        process::sleep_unless_woken(&COUNTS, counts, pause);
    }
    ENDED.store(Kernel.current_thread(), Relaxed);
    // Unmodelled Release: it publishes `ENDED` to `hold`, and loom has no kernel threads to wait for.
    COUNTS.fetch_sub(THREAD, Release);
    ptr::null_mut()
}

/// Returns once the kernel no longer counts a reclaimer among the process's threads.
fn hold() {
    COUNTS.fetch_add(HOLD, Relaxed);
    process::wake(&COUNTS);
    process::uncancelled(|| {
        // Unmodelled Acquire: it pairs with the end of `reclaim`.
        while !COUNTS.load(Acquire).is_multiple_of(HOLD) {
            sleep(POLL);
        }
        let ended = ENDED.load(Relaxed);
        if ended != 0 {
            (0..EXIT_POLLS).take_while(|_| !Kernel.has_exited(ended)).for_each(|_| sleep(POLL));
            let _ = ENDED.compare_exchange(ended, 0, Relaxed, Relaxed);
        }
    });
}

/// Runs `call` while the process has no thread of the heap's. Only `call` changes `errno`.
pub fn without_reclaimer<T>(call: impl FnOnce() -> T) -> T {
    if !is_allowed() {
        return call();
    }
    process::keeping_errno(hold);
    let result = call();
    COUNTS.fetch_sub(HOLD, Relaxed);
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
