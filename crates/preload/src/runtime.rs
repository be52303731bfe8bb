//! Finds what the process's C and C++ libraries offer. This library links against no C++ runtime,
//! so that a C program does not load one.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

pub fn is_glibc_at_least(major: u32, minor: u32) -> bool {
    // SAFETY: it returns a static string.
    let version = unsafe { CStr::from_ptr(libc::gnu_get_libc_version()) };
    let numbers =
        version.to_str().unwrap_or("").split('.').map_while(|part| part.parse::<u32>().ok());
    numbers.ge([major, minor])
}

/// Whether `code` is in this library.
#[inline]
pub fn is_ours(code: usize) -> bool {
    // The linker defines both, for each module apart.
    unsafe extern "C" {
        static __ehdr_start: u8;
        static _etext: u8;
    }
    ((&raw const __ehdr_start).addr()..(&raw const _etext).addr()).contains(&code)
}

/// The definition of `name` in the C++ runtime, if one is loaded.
///
/// A runtime that came with a plugin, such as a Python extension, is not in the global scope. So
/// after that scope, each module is asked in turn.
pub fn find(name: &CStr) -> Option<NonNull<c_void>> {
    let look_in = |handle| {
        // SAFETY: `name` is terminated, and each handle is a loaded module's.
        NonNull::new(unsafe { libc::dlsym(handle, name.as_ptr()) })
            .filter(|symbol| !is_ours(symbol.addr().get()))
    };
    let found = look_in(libc::RTLD_NEXT).or_else(|| {
        (0..).map_while(module_name).find_map(|path| {
            // SAFETY: the path is terminated, and `RTLD_NOLOAD` loads nothing.
            let module =
                unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
            let module = NonNull::new(module)?;
            let symbol = look_in(module.as_ptr());
            // SAFETY: the handle is not used again. The C++ code that called us keeps its runtime.
            unsafe { libc::dlclose(module.as_ptr()) };
            symbol
        })
    });
    // SAFETY: no preconditions. A failed look must not be what the program's next `dlerror` reports.
    unsafe { libc::dlerror() };
    found
}

/// A function of another library that may be needed often. [`find`] takes the loader's lock, and
/// clears the error that the program has yet to read.
pub struct Symbol {
    name: &'static CStr,
    /// Relaxed: the code was there before any of ours ran.
    bound: AtomicPtr<c_void>,
}

impl Symbol {
    pub const fn new(name: &'static CStr) -> Self {
        Self { name, bound: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Looks among the libraries that the program starts with, which are never unloaded.
    pub fn bind(&self) {
        // SAFETY: the name is terminated.
        unsafe {
            self.bound.store(libc::dlsym(libc::RTLD_NEXT, self.name.as_ptr()), Relaxed);
            libc::dlerror();
        }
    }

    /// What [`bind`](Self::bind) found.
    pub fn bound(&self) -> Option<NonNull<c_void>> {
        NonNull::new(self.bound.load(Relaxed))
    }

    pub fn find(&self) -> Option<NonNull<c_void>> {
        self.bound().or_else(|| find(self.name))
    }
}

type PathBuffer = [c_char; libc::PATH_MAX as usize];

/// The path of the `index`th loaded module. It is copied out, because `dlopen` can deadlock inside
/// `dl_iterate_phdr`, and another thread may unload the module afterwards.
fn module_name(index: usize) -> Option<PathBuffer> {
    unsafe extern "C" fn visit(
        module: *mut libc::dl_phdr_info,
        _: usize,
        state: *mut c_void,
    ) -> c_int {
        // SAFETY: it is the state below.
        let (skip, path) = unsafe { &mut *state.cast::<(usize, PathBuffer)>() };
        if *skip > 0 {
            *skip -= 1;
            return 0;
        }
        // SAFETY: the name is terminated, and the buffer's last byte stays zero.
        unsafe { libc::strncpy(path.as_mut_ptr(), (*module).dlpi_name, path.len() - 1) };
        1
    }
    let mut state: (usize, PathBuffer) = (index, [0; libc::PATH_MAX as usize]);
    // SAFETY: `visit` is given the state that it expects.
    (unsafe { libc::dl_iterate_phdr(Some(visit), (&raw mut state).cast()) } != 0).then_some(state.1)
}
