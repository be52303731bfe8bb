//! Wrappers for the calls of libc's that must not find the reclaimer running.
//!
//! `unshare` and `setns` need a process of one thread. The others give up a privilege, and would leave
//! it with a thread that libc does not know. Each wrapper ends the thread and calls the real function.
//! A later call to the heap starts a new thread, which inherits what the program has then.
//!
//! The wrappers get libc's names as weak symbols, which is enough for a program that links this crate.
//! The preloaded library exports them. A change that passes them by, as a raw system call does, the
//! thread notices for itself.

use core::arch::global_asm;
use core::ffi::{CStr, c_int, c_void};
use core::ptr;

use super::preloaded::Role;
use super::reclaimer::{restricting_one_thread, without_reclaimer};
use crate::os::module::Module;
use crate::os::process;
use crate::sync::{AtomicPtr, Relaxed};

/// Each of the functions takes at most five integers or pointers, in the registers of this type.
pub type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> c_int;

/// The function that a wrapper stands in front of.
struct Real {
    name: &'static CStr,
    /// Relaxed: the code was there before any of ours ran.
    code: AtomicPtr<c_void>,
}

impl Real {
    /// The preloaded library comes before libc, and passes its calls on. Any other module's calls go
    /// where they would have gone without the wrapper, which may be to the preloaded library.
    fn bind(&self, role: Role, own: Option<Module>) {
        let first = process::find_symbol(self.name);
        let is_own = own.is_none_or(|own| own.segment_of(first.addr()).is_some());
        let skips = role == Role::Provider || is_own;
        self.code.store(if skips { process::find_next_symbol(self.name) } else { first }, Relaxed);
    }

    fn get(&self) -> Function {
        // It is unbound only while an earlier constructor calls it.
        let bound = Some(self.code.load(Relaxed)).filter(|code| !code.is_null());
        let code = bound.unwrap_or_else(|| process::find_next_symbol(self.name));
        // SAFETY: glibc has every one of the names.
        unsafe { core::mem::transmute::<*mut c_void, Function>(code) }
    }
}

/// Whether a `prctl` with this option can take a privilege from the calling thread.
fn restricts(option: usize) -> bool {
    use libc::{
        PR_CAP_AMBIENT, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, PR_SET_SECUREBITS,
    };
    [PR_CAP_AMBIENT, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, PR_SET_SECUREBITS]
        .contains(&(option as c_int))
}

/// Calls `$each!` with the name of every wrapped function.
#[macro_export]
#[doc(hidden)]
macro_rules! with_guarded_calls {
    ($each:ident) => {
        $each! {
            unshare setns setuid setgid seteuid setegid setreuid setregid setresuid setresgid
            setgroups initgroups capset prctl
        }
    };
}
pub use with_guarded_calls;

macro_rules! wrappers {
    ($($name:ident)+) => {
        #[allow(non_camel_case_types)]
        enum Name { $($name),+ }

        static REAL: [Real; [$(Name::$name),+].len()] = [$(Real {
            name: match CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) {
                Ok(name) => name,
                Err(_) => unreachable!(),
            },
            code: AtomicPtr::new(ptr::null_mut()),
        }),+];

        $(
            /// # Safety
            ///
            /// As for libc's function of this name.
            pub unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize) -> c_int {
                // SAFETY: the caller's contract.
                let call = || unsafe { REAL[Name::$name as usize].get()(a, b, c, d, e) };
                match Name::$name {
                    Name::prctl if !restricts(a) => call(),
                    Name::prctl | Name::capset => restricting_one_thread(call),
                    _ => without_reclaimer(call),
                }
            }

            // Two releases of this crate can meet in one object file, under link-time optimisation.
            global_asm!(
                concat!(".ifndef ", stringify!($name)),
                concat!(".pushsection .text.tensalloc_", stringify!($name), ", \"ax\", %progbits"),
                ".balign 4",
                concat!(".weak ", stringify!($name)),
                concat!(".type ", stringify!($name), ", %function"),
                concat!(stringify!($name), ":"),
                jump!(),
                ".popsection",
                ".endif",
                sym $name,
            );
        )+
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp {}"
    };
}
#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b {}"
    };
}

with_guarded_calls!(wrappers);

/// Finds the real functions, at load. Later the loader's lock may be another thread's, or a parent's.
pub(super) fn bind(role: Role) {
    let own = Module::own();
    REAL.iter().for_each(|real| real.bind(role, own));
}
