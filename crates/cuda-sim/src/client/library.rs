//! Finds and loads `libcuda_sim.so`.

use std::ffi::{CStr, CString, c_void};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use tempfile::TempDir;

/// The path of `libcuda_sim.so`: `CUDA_SIM_LIBRARY`, or where Cargo put it for this program.
///
/// # Panics
///
/// If there is none.
pub fn library() -> PathBuf {
    if let Some(path) = std::env::var_os("CUDA_SIM_LIBRARY") {
        return std::fs::canonicalize(path).expect("CUDA_SIM_LIBRARY should name a file");
    }
    let program = std::env::current_exe().expect("the program should have a path");
    let paths =
        ["deps/", "", "../deps/"].map(|dir| program.with_file_name(format!("{dir}libcuda_sim.so")));
    // A doctest's program lies elsewhere, and Cargo gives it the directory in this variable.
    let search = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    paths
        .into_iter()
        .chain(
            std::env::split_paths(&search)
                .filter(|dir| dir.is_absolute())
                .map(|dir| dir.join("libcuda_sim.so")),
        )
        .find(|path| path.exists())
        .expect("libcuda_sim.so should be built with this program")
}

/// A private directory in which the driver, by both its names, and `libcublas.so` are the simulator, for a
/// child's `LD_LIBRARY_PATH`.
pub fn link_dir() -> TempDir {
    let dir = tempfile::tempdir().expect("a temporary directory");
    for name in ["libcuda.so", "libcuda.so.1", "libcublas.so"] {
        std::os::unix::fs::symlink(library(), dir.path().join(name))
            .expect("a link to the simulator");
    }
    dir
}

/// The address of a symbol of the simulator, which is loaded at the first call and stays.
pub fn symbol(name: &CStr) -> Option<*mut c_void> {
    static LIBRARY: OnceLock<usize> = OnceLock::new();
    let library = *LIBRARY.get_or_init(|| {
        let dir = link_dir();
        let path = CString::new(dir.path().join("libcuda.so").into_os_string().into_vec())
            .expect("a path has no NUL");
        // SAFETY: the strings end in NUL, the simulator runs no code when it is loaded, and
        // `exports::blas` defines the function with this signature.
        unsafe {
            let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
            assert!(
                !library.is_null(),
                "cannot load the simulator: {:?}",
                CStr::from_ptr(libc::dlerror())
            );
            let found = libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
            assert!(found == library, "another libcuda.so was loaded before the simulator");
            let stand_in: Option<extern "C" fn() -> bool> =
                std::mem::transmute(libc::dlsym(library, c"cudasim_stand_in_for_cublas".as_ptr()));
            assert!(stand_in.is_some_and(|it| it()), "the simulator cannot stand in for cuBLAS");
            library.expose_provenance()
        }
    });
    // SAFETY: the library is never closed.
    let address =
        unsafe { libc::dlsym(std::ptr::with_exposed_provenance_mut(library), name.as_ptr()) };
    (!address.is_null()).then_some(address)
}

/// Declares functions that call the simulator's symbols of the same names.
macro_rules! symbols {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
            type Function = unsafe extern "C" fn($($type),*) $(-> $result)?;
            static FUNCTION: OnceLock<Function> = OnceLock::new();
            let function = FUNCTION.get_or_init(|| {
                let name = CString::new(stringify!($name)).expect("a name has no NUL");
                // SAFETY: `exports::control` defines it with this signature.
                unsafe { std::mem::transmute::<*mut c_void, Function>(symbol(&name).expect("a current simulator")) }
            });
            // SAFETY: the caller's pointers are valid.
            unsafe { function($($argument),*) }
        }
    )*};
}

symbols! {
    fn cudasim_reset(config: *const libc::c_char) -> i32;
    fn cudasim_fail(rule: *const libc::c_char) -> i32;
    fn cudasim_tick();
    fn cudasim_advance(operations: u64);
    fn cudasim_complete();
    fn cudasim_complete_stream(stream: usize);
    fn cudasim_hold(stream: usize, held: i32);
    fn cudasim_set_capacity(device: i32, bytes: u64) -> i32;
    fn cudasim_host_access(address: usize, len: usize, write: i32);
    fn cudasim_expect_private(address: u64, len: usize);
    fn cudasim_peek(address: u64, out: *mut u8, len: usize) -> i32;
    fn cudasim_stat(name: *const libc::c_char) -> u64;
    fn cudasim_take_violations(out: *mut u8, capacity: usize) -> usize;
    fn cudasim_call_counts(out: *mut u8, capacity: usize) -> usize;
}
