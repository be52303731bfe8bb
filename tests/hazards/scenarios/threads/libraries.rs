//! Many copies of the heap in one process, each in a shared library.

use std::ffi::{CStr, CString, c_void};
use std::path::Path;
use std::time::Duration;
use std::{env, fs, mem, process, thread};

use crate::support::MIB;
use crate::support::block::LARGE_HEAP;
use crate::support::process::{Fork, check};

pub fn run() {
    let load = || (0..30).map(Library::load).inspect(Library::exercise).collect::<Vec<_>>();
    let libraries = thread::spawn(load).join().unwrap();

    // This thread has a cache in every library when it closes them, and exits afterwards.
    let close = move || {
        libraries.iter().for_each(Library::exercise);
        libraries[0].fill_and_free(LARGE_HEAP / (8 * MIB), 8 * MIB);
        libraries.into_iter().for_each(Library::close);
    };
    thread::spawn(close).join().unwrap();

    // The libraries' fork handlers are still due, and the first one's reclaimer is yet to wake.
    Fork::run(|| 0).join();
    thread::sleep(Duration::from_secs(2));
    thread::spawn(|| Library::load(0).exercise()).join().unwrap();
}

struct Library(*mut c_void);

// SAFETY: any thread may use a handle from `dlopen`.
unsafe impl Send for Library {}

impl Library {
    /// Loads a copy of the plugin, since the loader would share one file between its users.
    fn load(index: usize) -> Self {
        let plugin = env::current_exe().unwrap().with_file_name("libtensalloc_plugin.so");
        let name = format!("plugin-{}-{index}.so", process::id());
        let copy = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
        fs::copy(&plugin, &copy).unwrap_or_else(|error| panic!("{}: {error}", plugin.display()));
        let path = CString::new(copy.as_os_str().as_encoded_bytes()).unwrap();
        // SAFETY: the plugin's only initialiser is the heap's.
        let handle = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL) };
        fs::remove_file(copy).unwrap();
        // SAFETY: after a failure, `dlerror` returns a string.
        assert!(!handle.is_null(), "library {index}: {:?}", unsafe {
            CStr::from_ptr(libc::dlerror())
        });
        Self(handle)
    }

    fn exercise(&self) {
        self.fill_and_free(1000, 100);
        self.fill_and_free(4, MIB / 4);
    }

    fn fill_and_free(&self, count: usize, size: usize) {
        type Function = extern "C" fn(usize, usize) -> usize;
        // SAFETY: the library is open, and defines the function with this type.
        let function = unsafe {
            let symbol = libc::dlsym(self.0, c"fill_and_free".as_ptr());
            mem::transmute::<*mut c_void, Option<Function>>(symbol)
        };
        assert_eq!(function.expect("the plugin's function")(count, size), count);
    }

    fn close(self) {
        // SAFETY: the handle is open, and nothing from it is used again.
        check(unsafe { libc::dlclose(self.0) });
    }
}
