//! Exports the heap's wrappers for the calls that must not find the reclaimer running, such as
//! `setuid` and `unshare`.

use core::ffi::c_int;

use tensalloc::internal::global::guards::{self, with_guarded_calls};

use crate::malloc::export;

macro_rules! export_wrappers {
    ($($name:ident)+) => {
        export! {$(
            fn [$name](a: usize, b: usize, c: usize, d: usize, e: usize) -> c_int {
                // SAFETY: the caller's contract.
                unsafe { guards::$name(a, b, c, d, e) }
            }
        )+}
    };
}

with_guarded_calls!(export_wrappers);
