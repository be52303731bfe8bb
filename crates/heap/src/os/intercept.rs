//! Lets the hazard tests count the heap's system calls and make them fail.
//!
//! A test cannot do that by defining `madvise`, as it could for other code: the heap would take it
//! for a hook, and behave differently. Without the `intercept` feature, all this compiles to nothing.

use super::{Errno, Extent};

/// A system call that is about to be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Map,
    /// No call, but the news that one has mapped this range. It cannot fail.
    Mapped(Extent),
    Unmap,
    Advise,
    /// An `mremap`, with its destination if the heap names one.
    Move(Option<Extent>),
    Open,
    StartThread,
}

#[cfg(not(feature = "intercept"))]
#[inline]
pub(super) fn before(_call: Call) -> Result<(), Errno> {
    Ok(())
}

#[cfg(feature = "intercept")]
pub(super) use enabled::before;
#[cfg(feature = "intercept")]
pub use enabled::set;

#[cfg(feature = "intercept")]
mod enabled {
    // Not `crate::sync`: the pointer is to code, which needs no publishing.
    use core::sync::atomic::{self, Ordering::Relaxed};

    use super::{Call, Errno};

    type Interceptor = fn(Call) -> Result<(), Errno>;

    static INTERCEPTOR: atomic::AtomicPtr<()> = atomic::AtomicPtr::new(core::ptr::null_mut());

    /// Puts every later call to `interceptor`. It also runs on the reclaimer, so it may use
    /// neither libc nor a thread-local.
    pub fn set(interceptor: Interceptor) {
        INTERCEPTOR.store(interceptor as *mut (), Relaxed);
    }

    pub fn before(call: Call) -> Result<(), Errno> {
        // SAFETY: the pointer is null or came from an `Interceptor`.
        let interceptor = unsafe {
            core::mem::transmute::<*mut (), Option<Interceptor>>(INTERCEPTOR.load(Relaxed))
        };
        interceptor.map_or(Ok(()), |interceptor| interceptor(call))
    }
}
