//! The workloads on `malloc`: libc's, or that of a library that is preloaded.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::ptr;

use peers::mimalloc_version;
use workloads::program::{self, Subject};

#[global_allocator]
static ALLOC: std::alloc::System = std::alloc::System;

struct Malloc;

impl Subject for Malloc {
    fn describe(&self) -> String {
        malloc_library().unwrap_or_default() + &version().unwrap_or_default()
    }
}

fn find(name: &CStr) -> *mut c_void {
    // SAFETY: the name is a C string.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// The name of the file that the program's `malloc` comes from.
fn malloc_library() -> Option<String> {
    let mut place = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: a call that succeeds fills `place`, and its path is a C string.
    let path = unsafe {
        (libc::dladdr(find(c"malloc"), place.as_mut_ptr()) != 0).then_some(())?;
        CStr::from_ptr(place.assume_init().dli_fname)
    };
    Some(path.to_str().ok()?.rsplit('/').next()?.into())
}

/// The version of gperftools or mimalloc, if one of them is loaded.
fn version() -> Option<String> {
    type TcVersion = unsafe extern "C" fn(*mut c_int, *mut c_int, *mut c_void) -> *const c_char;
    type MiVersion = unsafe extern "C" fn() -> c_int;
    // SAFETY: the signatures are those of the libraries' headers. `tc_version` skips null arguments and
    // returns a static string.
    unsafe {
        if let Some(version) = mem::transmute::<*mut c_void, Option<MiVersion>>(find(c"mi_version"))
        {
            return Some(format!(", mimalloc {}", mimalloc_version(version())));
        }
        let version = mem::transmute::<*mut c_void, Option<TcVersion>>(find(c"tc_version"))?;
        let version = CStr::from_ptr(version(ptr::null_mut(), ptr::null_mut(), ptr::null_mut()));
        Some(format!(", {}", version.to_string_lossy()))
    }
}

fn main() -> std::process::ExitCode {
    program::main(&Malloc)
}
