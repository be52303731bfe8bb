//! The reclaimer thread: starting it, and keeping it away while the program must be without it.
//!
//! When the thread has to end early and no other can start at once, the heap is trimmed, since the
//! program may never make the call that starts the next one.

use core::time::Duration;

use super::{HEAP, settings};
use crate::global::headcount::Headcount;
use crate::heap::{Clocks, Local};
use crate::os::thread::{self, Thread, sleep};
use crate::os::{Kernel, Os, hooks, process};
use crate::sync::{AtomicBool, AtomicUsize, Relaxed};

/// The process that the heap was started or forked in. Zero before the constructor.
static PROCESS: AtomicUsize = AtomicUsize::new(0);

static HEADCOUNT: Headcount = Headcount::none();

/// Whether a fork that is under way has ended the thread.
static ENDED_FOR_FORK: AtomicBool = AtomicBool::new(false);

/// How often a hold looks whether the thread has gone.
const POLL: Duration = Duration::from_micros(20);
/// Looks at a thread that has ended. A debugger can keep it listed, or its id may be another's by now.
const EXIT_POLLS: usize = 10_000;

/// Lets this process, which has no reclaimer yet, start one.
pub fn allow() {
    HEADCOUNT.clear();
    ENDED_FOR_FORK.store(false, Relaxed);
    PROCESS.store(thread::process_id(), Relaxed);
}

/// Before the constructor the settings are unread. In the child of a `vfork`, a thread would die at
/// `exec` and the parent would never know.
fn is_allowed() -> bool {
    PROCESS.load(Relaxed) == thread::process_id()
}

/// For a slow call that allocates or frees `bytes`, at a point where its cache is in order.
#[inline]
pub fn start_if_due(local: Option<Local<'_>>, bytes: impl FnOnce() -> usize) {
    if HEAP.reclaimer.is_due() && HEAP.is_reclaimer_overdue(local, bytes()) {
        start();
    }
}

#[cold]
fn start() {
    if !settings::may_reclaim() {
        // So that it is not due again.
        HEAP.reclaimer.take_start();
    } else if hooks::are_present() {
        HEAP.stand_in_for_reclaimer(process::now(), || {
            thread::clock(libc::CLOCK_PROCESS_CPUTIME_ID)
        });
    } else if is_allowed() {
        // A handler that forked here would wait for a thread that is counted and not yet started.
        thread::without_signals(|| HEADCOUNT.start(&HEAP, || thread::spawn(reclaim)));
    }
}

fn clocks() -> Clocks {
    let all_threads = thread::clock(libc::CLOCK_PROCESS_CPUTIME_ID);
    Clocks {
        now: thread::clock(libc::CLOCK_MONOTONIC),
        cpu: all_threads.saturating_sub(thread::clock(libc::CLOCK_THREAD_CPUTIME_ID)),
    }
}

fn reclaim(this: &Thread) {
    loop {
        if hooks::are_present() {
            break HEAP.note_interruption();
        }
        if this.is_outdated() {
            HEAP.trim(None);
            break HEAP.note_interruption();
        }
        let Some(pause) = HEAP.tick(clocks(), this.may_open_files()) else { break };
        let pause = pause.min(this.longest_pause());
        if !HEADCOUNT.rest(&HEAP, |word, seen| thread::sleep_unless_woken(word, seen, pause)) {
            break;
        }
    }
    HEADCOUNT.end(Kernel.current_thread(), await_exit);
}

fn await_exit(thread: u64) {
    // POSIX has no way to ask about a thread that may be gone.
    let polls = if thread::IS_PTHREAD { 0 } else { EXIT_POLLS };
    (0..polls).take_while(|_| !Kernel.has_exited(thread)).for_each(|_| sleep(POLL));
}

/// Returns once the kernel no longer counts a reclaimer among the process's threads, and says
/// whether one was running.
fn hold() -> bool {
    process::uncancelled(|| HEADCOUNT.hold(thread::wake, || sleep(POLL), await_exit))
}

/// While one of these exists, the process has no thread of the heap's. It leaves `errno` alone.
pub struct Absence {
    /// Whether the thread is to be started again at the end, or `None` if nothing is held.
    comes_back: Option<bool>,
}

impl Absence {
    pub fn begin() -> Self {
        let comes_back = is_allowed().then(|| {
            let was_running = process::keeping_errno(hold);
            let comes_back = was_running && thread::count() > 1;
            if was_running && !comes_back {
                HEAP.trim(None);
            }
            comes_back
        });
        Self { comes_back }
    }
}

impl Drop for Absence {
    fn drop(&mut self) {
        if let Some(comes_back) = self.comes_back {
            HEADCOUNT.release();
            if comes_back {
                start();
            }
        }
    }
}

/// Runs `call` while the process has no thread of the heap's.
pub fn without_reclaimer<T>(call: impl FnOnce() -> T) -> T {
    let _absence = Absence::begin();
    call()
}

/// The same for a `call` that restricts only the calling thread. If the program has others, they keep
/// the privilege, and the reclaimer may keep it for as long as they do.
pub fn restricting_one_thread<T>(call: impl FnOnce() -> T) -> T {
    if HEADCOUNT.has_thread() && thread::count() <= 2 { without_reclaimer(call) } else { call() }
}

/// Ends the thread, so that a program with none of its own has one thread on both sides of the fork.
pub fn before_fork() {
    if !thread::IS_PTHREAD && is_allowed() && hold() {
        ENDED_FOR_FORK.store(true, Relaxed);
    }
}

/// In the parent. The thread comes back at once if the program has others among which to miss it.
pub fn after_fork(local: Option<Local<'_>>) {
    if thread::IS_PTHREAD || !is_allowed() {
        return;
    }
    HEADCOUNT.release();
    HEAP.postpone_reclaimer(local);
    if !ENDED_FOR_FORK.swap(false, Relaxed) {
        return;
    }
    if thread::count() > 1 {
        start();
    }
    if HEAP.reclaimer.is_due() {
        HEAP.trim(None);
    }
}

/// Called by each exiting thread that has a cache.
///
/// Once the main thread has left by `pthread_exit`, the process ends with its last pthread. That must
/// not be the reclaimer, which may never end.
pub fn on_thread_exit() {
    if thread::IS_PTHREAD && thread::is_main() && is_allowed() {
        hold();
    }
}
