//! Threads, clocks and the loader: what ties the process's one heap into libc.

use core::ffi::{CStr, c_void};
use core::mem::MaybeUninit;
use core::ptr;
use core::time::Duration;

pub use super::caller::{keeping_errno, uncancelled};
pub use super::native::{
    is_main_thread, leave_descriptor_table, name_thread, sleep_unless_woken, wake,
};
use crate::sync::{AtomicU32, AtomicUsize, Relaxed};

/// The stacks to try for a thread. The program's thread-locals come out of it, and may need the second.
const STACKS: [usize; 2] = [8 << 20, 1 << 30];

/// Starts a detached thread with every signal blocked, so that none meant for the program runs there.
///
/// It takes nothing from the default attributes. The program may have put a signal mask in them, and
/// glibc calls `malloc` while it holds their lock.
pub fn spawn(main: extern "C" fn(*mut c_void) -> *mut c_void) -> bool {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (mut attributes, mut thread) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let attributes = attributes.as_mut_ptr();
    // SAFETY: each value is initialised by the call that first takes it.
    keeping_errno(|| unsafe {
        libc::sigfillset(all.as_mut_ptr());
        if libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr()) != 0 {
            return false;
        }
        libc::pthread_attr_init(attributes);
        libc::pthread_attr_setdetachstate(attributes, libc::PTHREAD_CREATE_DETACHED);
        let mut statuses = STACKS.into_iter().map(|stack| {
            libc::pthread_attr_setstacksize(attributes, stack);
            libc::pthread_create(thread.as_mut_ptr(), attributes, main, ptr::null_mut())
        });
        let started = statuses.find(|&status| status != libc::EINVAL) == Some(0);
        libc::pthread_attr_destroy(attributes);
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        started
    })
}

/// Takes the calling thread out of a real-time class, which a new one inherits from its creator.
/// That needs no privilege.
pub fn leave_real_time() {
    // SAFETY: `sched_param` is plain integers, and the calls concern only this thread.
    unsafe {
        let (thread, mut policy, mut parameters) = (libc::pthread_self(), 0, core::mem::zeroed());
        libc::pthread_getschedparam(thread, &mut policy, &mut parameters);
        if matches!(policy, libc::SCHED_FIFO | libc::SCHED_RR) {
            parameters.sched_priority = libc::sched_get_priority_min(libc::SCHED_OTHER);
            libc::pthread_setschedparam(thread, libc::SCHED_OTHER, &parameters);
        }
    }
}

fn clock(id: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is writable, and stays zero if the call fails.
    unsafe { libc::clock_gettime(id, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The monotonic clock.
pub fn now() -> Duration {
    clock(libc::CLOCK_MONOTONIC)
}

/// The CPU time that the process has used, less the calling thread's.
pub fn cpu_time_of_others() -> Duration {
    clock(libc::CLOCK_PROCESS_CPUTIME_ID).saturating_sub(clock(libc::CLOCK_THREAD_CPUTIME_ID))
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

/// The start of `struct r_debug`, in which the loader tells debuggers what it is doing.
#[repr(C)]
pub struct Loader {
    version: libc::c_int,
    modules: AtomicUsize,
    breakpoint: usize,
    state: AtomicU32,
}

impl Loader {
    /// The loader's own, or null. The program may have a copy, which is never brought up to date.
    pub fn find() -> *mut Self {
        find_symbol_in(libc::RTLD_NEXT, c"_r_debug").cast()
    }

    /// Whether some thread is mapping or unmapping libraries.
    pub fn is_busy(&self) -> bool {
        const CONSISTENT: u32 = 0;
        self.state.load(Relaxed) != CONSISTENT
    }
}

/// Runs `handler` in the child of every `fork`.
pub fn on_fork_in_child(handler: extern "C" fn()) {
    // SAFETY: `handler` is safe to call, and `pin_module` keeps it mapped.
    unsafe { libc::pthread_atfork(None, None, Some(handler)) };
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

    /// The hook as a number that is never zero.
    pub fn to_bits(self) -> usize {
        self.0 as usize + 1
    }

    pub fn from_bits(bits: usize) -> Option<Self> {
        Some(Self(bits.checked_sub(1)? as libc::pthread_key_t))
    }
}
