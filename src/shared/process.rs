//! Tells state that a fork copied from state that is this process's alone.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64};

/// Rises in every child that libc's `fork` makes.
static GENERATION: AtomicU64 = AtomicU64::new(0);
/// How many forks have begun, and how many of them have returned. Both only rise.
static BEGUN: AtomicU64 = AtomicU64::new(0);
static ENDED: AtomicU64 = AtomicU64::new(0);
static WATCHING: AtomicBool = AtomicBool::new(false);

/// Differs between a process and each of its descendants. Neither half would do alone: an
/// ancestor's id can come round again, and a raw `clone` runs no fork handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    id: u32,
    generation: u64,
}

/// A point in the life of a process.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub process: Process,
    forks_ended: u64,
}

impl Moment {
    pub fn now() -> Self {
        watch_forks();
        // Unmodelled SeqCst: what is made next must not be in the copy of a fork seen to have ended.
        let forks_ended = ENDED.load(SeqCst);
        // Without the handlers, any moment may be followed by a fork.
        let forks_ended = if WATCHING.load(Relaxed) { forks_ended } else { u64::MAX };
        Self {
            process: Process { id: std::process::id(), generation: GENERATION.load(Relaxed) },
            forks_ended,
        }
    }

    /// Whether a fork may have copied what was made at this moment: one was under way then, or has
    /// begun since. Parent and child get the same answer.
    pub fn forked_since(self) -> bool {
        // Unmodelled SeqCst: a fork that this misses must copy what the caller has done so far.
        BEGUN.load(SeqCst) != self.forks_ended || std::process::id() != self.process.id
    }
}

// A fork that is under way misses handlers added later, and its child would share uncounted bytes.
crate::on_load::on_load!(watch_forks);

fn watch_forks() {
    extern "C" fn before() {
        // Unmodelled SeqCst: it comes before the kernel's copy, and pairs with `forked_since`.
        BEGUN.fetch_add(1, SeqCst);
    }
    extern "C" fn in_parent() {
        // Unmodelled SeqCst: it comes after the kernel's copy, and pairs with `now`.
        ENDED.fetch_add(1, SeqCst);
    }
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
        // Other threads' forks never return here.
        ENDED.store(BEGUN.load(Relaxed), Relaxed);
    }

    // Threads that race here each add the handlers, which does no harm.
    if !WATCHING.load(Relaxed) {
        // SAFETY: the handlers only change atomics, and libc forgets them with this library.
        let status = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        WATCHING.store(status == 0, Relaxed);
    }
}
