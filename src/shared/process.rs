//! Tells state that a fork copied from state that is this process's alone.

// Not `crate::sync`: these order nothing, and outlive any one of loom's executions.
use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::forks::Forks;

/// Rises in every child that libc's `fork` makes.
static GENERATION: AtomicU64 = AtomicU64::new(0);
static WATCHING: AtomicBool = AtomicBool::new(false);

crate::sync::shared_static! {
    static FORKS: Forks = Forks::new();
}

/// This process's counts, for a model that plays the fork handlers.
#[cfg(tensalloc_loom)]
pub fn forks() -> &'static Forks {
    &FORKS
}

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
        let forks_ended = FORKS.ended();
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
        FORKS.any_since(self.forks_ended) || std::process::id() != self.process.id
    }
}

// A fork that is under way misses handlers added later, and its child would share uncounted bytes.
#[cfg(not(tensalloc_loom))]
crate::on_load::on_load!(watch_forks);

fn watch_forks() {
    extern "C" fn before() {
        FORKS.begin();
    }
    extern "C" fn in_parent() {
        FORKS.end();
    }
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
        FORKS.end_all();
    }

    // Threads that race here each add the handlers, which does no harm.
    if !WATCHING.load(Relaxed) {
        // SAFETY: the handlers only change atomics, and libc forgets them with this library.
        let status = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        WATCHING.store(status == 0, Relaxed);
    }
}
