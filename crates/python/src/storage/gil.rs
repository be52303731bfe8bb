//! What the stable ABI and pyo3 lack for running finalizers on any thread.

use core::mem;
use std::sync::OnceLock;
use std::thread;

use pyo3::ffi;
use pyo3::prelude::*;

/// Gives the thread state that has the GIL, or null. From Python 3.12, only if it is the caller's.
type Current = extern "C" fn() -> *mut ffi::PyThreadState;

static CURRENT: OnceLock<Option<Current>> = OnceLock::new();

/// Looks up what [`held`] needs, so that it never waits for the loader.
pub fn prepare() {
    CURRENT.get_or_init(|| {
        // The first name is from Python 3.13.
        [c"PyThreadState_GetUnchecked", c"_PyThreadState_UncheckedGet"].iter().find_map(|name| {
            // SAFETY: a symbol of either name is such a function.
            unsafe { mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr())) }
        })
    });
}

/// The GIL, if this thread is known to hold it. `PyGILState_Check` would not do: it says yes to
/// every thread once there has been a subinterpreter.
///
/// # Safety
///
/// The interpreter lives until this returns, and the result does not outlive the caller's frame.
pub unsafe fn held<'py>() -> Option<Python<'py>> {
    let current = CURRENT.get().copied()??();
    // SAFETY: the caller's contract. This thread's state is current only while it has the GIL.
    unsafe {
        (!current.is_null() && current == ffi::PyGILState_GetThisThreadState())
            .then(|| Python::assume_attached())
    }
}

/// Runs `call`, which may run Python code. If Python ends the thread there, as it does a daemon
/// thread at exit, the thread sleeps for good: to unwind further would abort the process.
pub fn park_if_ended(call: impl FnOnce()) {
    struct Park;

    impl Drop for Park {
        fn drop(&mut self) {
            while !thread::panicking() {
                // SAFETY: it has no precondition.
                unsafe { libc::pause() };
            }
        }
    }

    let park = Park;
    call();
    mem::forget(park);
}
