//! Tells state that a fork inherited from the process's own.

use core::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// Rises in every child that libc's `fork` makes.
static FORKS: AtomicU64 = AtomicU64::new(0);
static WATCHING: AtomicBool = AtomicBool::new(false);

/// Differs between a process and each of its descendants. Neither half would do alone: an
/// ancestor's id can come round again, and a raw `clone` runs no fork handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process {
    id: u32,
    forks: u64,
}

impl Process {
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }

        // Threads that race here each add the handler, which does no harm.
        if !WATCHING.load(Relaxed) {
            // SAFETY: the handler only bumps an atomic, and libc forgets it with this library.
            let status = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            WATCHING.store(status == 0, Relaxed);
        }
        Self {
            id: std::process::id(),
            forks: FORKS.load(Relaxed),
        }
    }
}
