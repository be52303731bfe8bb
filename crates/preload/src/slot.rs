//! Each thread's pointer to its cache, in initial-exec thread-local storage.
//!
//! An ordinary thread-local of a shared library is reached through `__tls_get_addr`, which may call
//! `malloc`. This one is at a fixed offset from the thread pointer, which stable Rust can only say
//! in assembly.

use core::arch::{asm, global_asm};

use tensalloc::internal::global::{NOT_YET, Slot};
use tensalloc::internal::heap::Cache;

// The loader copies this value to each thread, and does so for the first before it calls `malloc`.
global_asm!(
    ".pushsection .tdata.tensalloc_cache, \"awT\", %progbits",
    ".balign 8",
    ".globl tensalloc_cache",
    ".hidden tensalloc_cache",
    ".type tensalloc_cache, %tls_object",
    ".size tensalloc_cache, 8",
    "tensalloc_cache:",
    ".quad {not_yet}",
    ".popsection",
    not_yet = sym NOT_YET,
);

pub struct InitialExec;

// SAFETY: the variable is thread-local and starts as `NOT_YET`, and only `set` writes it.
unsafe impl Slot for InitialExec {
    #[inline(always)]
    fn get() -> &'static Cache {
        let cache: *const Cache;
        // SAFETY: it reads this thread's variable, which only ever holds a static reference.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!(
                "mov {0}, qword ptr [rip + tensalloc_cache@GOTTPOFF]",
                "mov {0}, qword ptr fs:[{0}]",
                out(reg) cache,
                options(pure, readonly, nostack, preserves_flags),
            );
            #[cfg(target_arch = "aarch64")]
            asm!(
                "adrp {0}, :gottprel:tensalloc_cache",
                "ldr {0}, [{0}, :gottprel_lo12:tensalloc_cache]",
                "mrs {1}, tpidr_el0",
                "ldr {0}, [{1}, {0}]",
                out(reg) cache,
                out(reg) _,
                options(pure, readonly, nostack, preserves_flags),
            );
            &*cache
        }
    }

    unsafe fn set(cache: &'static Cache) {
        // SAFETY: it writes this thread's variable.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!(
                "mov {0}, qword ptr [rip + tensalloc_cache@GOTTPOFF]",
                "mov qword ptr fs:[{0}], {1}",
                out(reg) _,
                in(reg) cache,
                options(nostack, preserves_flags),
            );
            #[cfg(target_arch = "aarch64")]
            asm!(
                "adrp {0}, :gottprel:tensalloc_cache",
                "ldr {0}, [{0}, :gottprel_lo12:tensalloc_cache]",
                "mrs {1}, tpidr_el0",
                "str {2}, [{1}, {0}]",
                out(reg) _,
                out(reg) _,
                in(reg) cache,
                options(nostack, preserves_flags),
            );
        }
    }
}
