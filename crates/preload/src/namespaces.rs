//! The calls that the kernel refuses to a process of several threads. A program that has started
//! none counts on them, and knows nothing of the reclaimer.

use core::ffi::{c_int, c_long};

use tensalloc::internal::global::without_reclaimer;

use crate::malloc::export;

export! {
    fn [unshare](flags: c_int) -> c_int {
        // Whatever the flags: a thread that stayed behind would keep the old namespaces alive.
        // SAFETY: it takes no pointer.
        without_reclaimer(|| unsafe { libc::syscall(libc::SYS_unshare, c_long::from(flags)) as c_int })
    }

    fn [setns](namespace: c_int, kinds: c_int) -> c_int {
        // SAFETY: it takes no pointer.
        without_reclaimer(|| unsafe { libc::syscall(libc::SYS_setns, namespace, kinds) as c_int })
    }
}
