//! The environment, the loader and the handlers: what ties the process's one heap into libc.

use core::ffi::{CStr, c_void};
use core::mem::MaybeUninit;
use core::time::Duration;

pub use super::caller::{keeping_errno, uncancelled};

/// The monotonic clock, through libc. It is faster than a system call, and not for the reclaimer.
pub fn now() -> Duration {
    super::caller::clock(libc::CLOCK_MONOTONIC)
}

/// Passes the value of the environment variable `name`, if it is set, to `read`.
pub fn with_variable(name: &CStr, read: impl FnOnce(&[u8])) {
    // SAFETY: `getenv` returns null or a terminated string, which stays until someone changes the
    // environment. Whoever does that while other threads run has promised that none reads it.
    unsafe {
        let value = libc::getenv(name.as_ptr());
        if !value.is_null() {
            read(CStr::from_ptr(value).to_bytes());
        }
    }
}

/// Keeps the library that holds this code loaded for good. Otherwise `dlclose` could unmap a
/// destructor that is still due, or the reclaimer under its feet.
pub fn pin_module() {
    let mut module = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: `dladdr` fills `module` when it returns non-zero. `RTLD_NOLOAD` loads nothing.
    unsafe {
        if libc::dladdr(pin_module as *const c_void, module.as_mut_ptr()) == 0 {
            return;
        }
        let module = module.assume_init();
        // The program itself cannot be unloaded, and its name would only start a search of the disk.
        #[cfg(target_os = "linux")]
        {
            let mut program = MaybeUninit::<libc::Dl_info>::uninit();
            let headers = super::pointer(libc::getauxval(libc::AT_PHDR) as usize);
            if libc::dladdr(headers.cast(), program.as_mut_ptr()) != 0
                && program.assume_init().dli_fbase == module.dli_fbase
            {
                return;
            }
        }
        libc::dlopen(module.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
    }
}

/// The address of what the process knows by `name`, or null.
pub fn find_symbol(name: &CStr) -> *mut c_void {
    find_symbol_in(libc::RTLD_DEFAULT, name)
}

/// The same among the modules that the loader searches after the one that holds this code.
pub fn find_next_symbol(name: &CStr) -> *mut c_void {
    find_symbol_in(libc::RTLD_NEXT, name)
}

fn find_symbol_in(scope: *mut c_void, name: &CStr) -> *mut c_void {
    // SAFETY: `name` is terminated, and each scope is one of libc's constants.
    unsafe {
        let symbol = libc::dlsym(scope, name.as_ptr());
        if symbol.is_null() {
            // Or the program's next `dlerror` would report this.
            libc::dlerror();
        }
        symbol
    }
}

/// Runs the first handler before every `fork`, and the others after it in the parent and the child.
pub fn on_fork(before: extern "C" fn(), in_parent: extern "C" fn(), in_child: extern "C" fn()) {
    // SAFETY: the handlers are safe to call, and `pin_module` keeps them mapped.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}

/// A destructor that runs when a thread that armed it exits.
#[derive(Clone, Copy)]
pub(crate) struct ExitHook(libc::pthread_key_t);

impl ExitHook {
    /// Fails if the process is out of pthread keys.
    pub fn new(destructor: unsafe extern "C" fn(*mut c_void)) -> Option<Self> {
        let mut key = 0;
        // SAFETY: `key` is writable. What the destructor gets is for whoever arms it to say.
        (unsafe { libc::pthread_key_create(&mut key, Some(destructor)) } == 0).then_some(Self(key))
    }

    /// Has the destructor called with `value` when the calling thread exits.
    pub fn arm(self, value: *const c_void) {
        // SAFETY: setting a key only stores the value.
        keeping_errno(|| unsafe { libc::pthread_setspecific(self.0, value) });
    }

    /// What the calling thread has armed it with, or null.
    pub fn value(self) -> *mut c_void {
        // SAFETY: the key exists.
        unsafe { libc::pthread_getspecific(self.0) }
    }
}
