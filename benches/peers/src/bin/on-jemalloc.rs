//! The workloads on jemalloc.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::ptr;

use workloads::program::{self, Subject};

#[global_allocator]
static ALLOC: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// It needs no `collect`: by default it purges a block as big as the probe's when that is freed.
struct Jemalloc;

impl Subject for Jemalloc {
    fn describe(&self) -> String {
        // SAFETY: these are the types in jemalloc's manual, and the version is a static C string.
        let (version, dirty, muzzy) = unsafe {
            (
                CStr::from_ptr(read::<*const c_char>(c"version")).to_string_lossy(),
                read::<isize>(c"opt.dirty_decay_ms"),
                read::<isize>(c"opt.muzzy_decay_ms"),
            )
        };
        let release = version.split('-').next().unwrap_or_default();
        format!("jemalloc {release}, dirty_decay_ms {dirty}, muzzy_decay_ms {muzzy}")
    }
}

/// # Safety
///
/// `T` is the type of the control `name`.
unsafe fn read<T>(name: &CStr) -> T {
    let mut value = MaybeUninit::<T>::uninit();
    let (out, mut size) = (value.as_mut_ptr().cast(), size_of::<T>());
    // SAFETY: `out` has room for `size` bytes, which a call that succeeds fills with a `T`.
    unsafe {
        let status = tikv_jemalloc_sys::mallctl(name.as_ptr(), out, &mut size, ptr::null_mut(), 0);
        assert_eq!(status, 0, "jemalloc cannot read {name:?}");
        value.assume_init()
    }
}

fn main() -> std::process::ExitCode {
    program::main(&Jemalloc)
}
