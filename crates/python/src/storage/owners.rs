//! Lets go of the Python objects that own storages' memory.
//!
//! A DLPack consumer may drop a storage's last reference on any thread, under any lock, even after
//! Python has gone. So that drop never takes the GIL: it queues the owner. The queue is drained at
//! once if the thread has the GIL anyway. Otherwise the main thread drains it between two bytecodes,
//! or any thread that makes or drops a `Storage`.

use core::cell::Cell;
use core::ffi::{c_int, c_void};
use core::ptr;
use std::thread;
use std::time::{Duration, Instant};

use pyo3::ffi;
use pyo3::prelude::*;
use tensalloc::internal::interpreter::{ExitGate, Wakeup};
use tensalloc::storage::DropQueue;

use super::gil;

pub static QUEUE: DropQueue = DropQueue::new(release_or_ask);

/// It is closed when Python exits. Owners are left alone from then on.
static GATE: ExitGate = ExitGate::open();
/// A thread that never leaves the gate, being stuck in a finalizer or lost in a fork, delays the
/// exit by this much.
const PATIENCE: Duration = Duration::from_secs(2);

/// Python has room for only 32 calls that await the main thread.
static MAIN_THREAD: Wakeup = Wakeup::idle();

thread_local! {
    static RELEASING: Cell<bool> = const { Cell::new(false) };
}

/// Drops the queued owners.
pub fn release(_: Python<'_>) {
    gil::prepare();
    // An owner may be a storage with an owner. The outer drain takes those in turn, on a flat stack.
    if !RELEASING.replace(true) {
        GATE.unless_closed(|| gil::park_if_ended(|| _ = QUEUE.drain()));
        RELEASING.set(false);
    }
}

fn release_or_ask() {
    // SAFETY: the interpreter waits at the gate.
    GATE.unless_closed(|| match unsafe { gil::held() } {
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
        MAIN_THREAD.receive();
        // SAFETY: pending calls run with the GIL.
        release(unsafe { Python::assume_attached() });
        0
    }

    // SAFETY: the call needs no GIL, only an interpreter.
    let ask = || unsafe { ffi::Py_AddPendingCall(Some(on_main_thread), ptr::null_mut()) } == 0;
    MAIN_THREAD.request(ask);
}

/// For `atexit`: releases what is queued, and waits for the threads that are doing so.
#[pyfunction]
pub fn close(py: Python<'_>) {
    release(py);
    GATE.close();
    py.detach(|| {
        let start = Instant::now();
        while !GATE.is_deserted() && start.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(1));
        }
    });
}
