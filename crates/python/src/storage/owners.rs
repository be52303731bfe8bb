//! Lets go of the Python objects that own storages' memory.
//!
//! A DLPack consumer may drop a storage's last reference on any thread, under any lock, even after
//! Python has gone. So that drop never takes the GIL: it queues the owner. The queue is drained at
//! once if the thread has the GIL anyway. Otherwise the main thread drains it between two bytecodes,
//! or any thread that makes or drops a `Storage`.

use core::cell::Cell;
use core::ffi::{c_int, c_void};
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::ffi;
use pyo3::prelude::*;
use tensalloc::storage::DropQueue;

use super::gil;

pub static QUEUE: DropQueue = DropQueue::new(release_or_ask);

/// How many threads are calling into Python from here, and [`CLOSED`].
static GATE: AtomicUsize = AtomicUsize::new(0);
/// Python is exiting. Owners are left alone from here on.
const CLOSED: usize = 1 << (usize::BITS - 1);
/// A thread that never leaves the gate, being stuck in a finalizer or lost in a fork, delays the
/// exit by this much.
const PATIENCE: Duration = Duration::from_secs(2);

/// Whether a call awaits the main thread. Python has room for only 32 of them.
static ASKED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static RELEASING: Cell<bool> = const { Cell::new(false) };
}

fn unless_closed(call: impl FnOnce()) {
    // All are changes of one word, so either `close` counts this thread, or this thread sees it.
    if GATE.fetch_add(1, Acquire) & CLOSED == 0 {
        call();
    }
    // Release pairs with the load in `close`.
    GATE.fetch_sub(1, Release);
}

/// Drops the queued owners.
pub fn release(_: Python<'_>) {
    gil::prepare();
    // An owner may be a storage with an owner. The outer drain takes those in turn, on a flat stack.
    if !RELEASING.replace(true) {
        unless_closed(|| gil::park_if_ended(|| _ = QUEUE.drain()));
        RELEASING.set(false);
    }
}

fn release_or_ask() {
    // SAFETY: the interpreter waits at the gate.
    unless_closed(|| match unsafe { gil::held() } {
        Some(py) => release(py),
        // SAFETY: as above.
        None => unsafe { ask_main_thread() },
    });
}

/// # Safety
///
/// The interpreter lives until this returns.
unsafe fn ask_main_thread() {
    extern "C" fn on_main_thread(_: *mut c_void) -> c_int {
        // AcqRel pairs with the swap below: the drain sees the owner of whoever did not ask again.
        ASKED.swap(false, AcqRel);
        // SAFETY: pending calls run with the GIL.
        release(unsafe { Python::assume_attached() });
        0
    }

    // SAFETY: the call needs no GIL, only an interpreter.
    let ask = || unsafe { ffi::Py_AddPendingCall(Some(on_main_thread), ptr::null_mut()) } == 0;
    if !ASKED.swap(true, AcqRel) && !ask() {
        ASKED.store(false, Release);
    }
}

/// For `atexit`: releases what is queued, and waits for the threads that are doing so.
#[pyfunction]
pub fn close(py: Python<'_>) {
    release(py);
    GATE.fetch_or(CLOSED, AcqRel);
    py.detach(|| {
        let start = Instant::now();
        while GATE.load(Acquire) != CLOSED && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
    });
}
