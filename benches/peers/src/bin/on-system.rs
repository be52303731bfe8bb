//! The workloads on `malloc`: libc's, or tcmalloc's when that is preloaded.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{mem, ptr};

use workloads::program::{self, Subject};

#[global_allocator]
static ALLOC: std::alloc::System = std::alloc::System;

struct Malloc;

impl Subject for Malloc {
    fn describe(&self) -> String {
        active_tcmalloc().map_or("libc malloc".into(), |v| format!("tcmalloc, {v}"))
    }
}

/// The version of gperftools, if it is loaded and owns what the global allocator returns.
fn active_tcmalloc() -> Option<String> {
    type GetOwnership = unsafe extern "C" fn(*const u8) -> c_int;
    type Version = unsafe extern "C" fn(*mut c_int, *mut c_int, *mut c_void) -> *const c_char;
    const OWNED: c_int = 1;

    // SAFETY: the names are C strings. The signatures are those of gperftools' headers, where
    // `tc_version` skips null arguments and returns a static string.
    unsafe {
        let find = |name: &CStr| libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        let ownership: Option<GetOwnership> = mem::transmute(find(c"MallocExtension_GetOwnership"));
        let version: Option<Version> = mem::transmute(find(c"tc_version"));
        let version = version?(ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        (ownership?(&*Box::new(0)) == OWNED)
            .then(|| CStr::from_ptr(version).to_string_lossy().into_owned())
    }
}

fn main() -> std::process::ExitCode {
    program::main(&Malloc)
}
