//! System calls that do not pass through libc.
//!
//! The reclaimer must not enter libc, which does not know of it. On the program's threads, a raw call
//! leaves `errno` alone, cannot be cancelled, and reaches no wrapper that might allocate.
//!
//! Every call made here is in systemd's `@system-service` and in Docker's default profile.

use core::arch::asm;

use crate::os::Errno;

/// Makes the named system call. Each argument is an integer or a pointer.
macro_rules! syscall {
    ($name:ident $(, $argument:expr)* $(,)?) => {
        $crate::os::linux::syscall::call(libc::$name, [$($argument as usize),*])
    };
}
pub(super) use syscall;

/// # Safety
///
/// As for the system call `number`.
#[inline]
pub unsafe fn call<const N: usize>(
    number: libc::c_long,
    arguments: [usize; N],
) -> Result<usize, Errno> {
    let nth = |index: usize| if index < N { arguments[index] } else { 0 };
    let result: isize;
    // SAFETY: the caller's contract, and the kernel's calling convention.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") nth(0), in("rsi") nth(1), in("rdx") nth(2),
            in("r10") nth(3), in("r8") nth(4), in("r9") nth(5),
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            in("x8") number,
            inlateout("x0") nth(0) as isize => result,
            in("x1") nth(1), in("x2") nth(2), in("x3") nth(3), in("x4") nth(4), in("x5") nth(5),
            options(nostack),
        );
    }
    decode(result)
}

/// The kernel returns an error as its negated number.
pub fn decode(result: isize) -> Result<usize, Errno> {
    if (-4095..0).contains(&result) { Err(Errno(-result as i32)) } else { Ok(result as usize) }
}
