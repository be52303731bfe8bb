//! The driver's life in a process: before `cuInit`, after a fork, and at exit.
//!
//! The atomics here guard no other data, so they are relaxed.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use crate::status::Status;

const NEW: u8 = 0;
const RUNNING: u8 = 1;
const FORKED: u8 = 2;
const EXITING: u8 = 3;

static STAGE: AtomicU8 = AtomicU8::new(NEW);

/// Calls made by forked children, on a page that they share with their parent.
static CHILD_CALLS: OnceLock<&AtomicU64> = OnceLock::new();

pub fn start() {
    extern "C" fn forked() {
        STAGE.store(FORKED, Relaxed);
    }
    extern "C" fn exiting() {
        let _ = STAGE.compare_exchange(RUNNING, EXITING, Relaxed, Relaxed);
    }
    CHILD_CALLS.get_or_init(|| {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: the handlers only store to a static. The new page is zeroed, aligned and never unmapped.
        unsafe {
            libc::pthread_atfork(None, None, Some(forked));
            libc::atexit(exiting);
            let page = libc::mmap(std::ptr::null_mut(), size_of::<u64>(), protection, flags, -1, 0);
            assert!(page != libc::MAP_FAILED, "cannot map a page");
            AtomicU64::from_ptr(page.cast())
        }
    });
    let _ = STAGE.compare_exchange(NEW, RUNNING, Relaxed, Relaxed);
}

/// The error that `call` gets at this stage, if any. It takes no lock, which a child could not.
#[inline]
pub fn refusal(call: &str) -> Option<Status> {
    match STAGE.load(Relaxed) {
        RUNNING => None,
        NEW => {
            (!matches!(call, "cuInit" | "cuDriverGetVersion")).then_some(Status::NOT_INITIALIZED)
        }
        FORKED => {
            CHILD_CALLS.get().map(|calls| calls.fetch_add(1, Relaxed));
            Some(Status::NOT_INITIALIZED)
        }
        _ => Some(Status::DEINITIALIZED),
    }
}

pub fn is_exiting() -> bool {
    STAGE.load(Relaxed) == EXITING
}

pub fn child_calls() -> u64 {
    CHILD_CALLS.get().map_or(0, |calls| calls.load(Relaxed))
}

pub fn take_child_calls() -> u64 {
    CHILD_CALLS.get().map_or(0, |calls| calls.swap(0, Relaxed))
}
