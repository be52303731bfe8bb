//! Other libraries' hooks on the calls that take pages away.
//!
//! UCX, libfabric and Open MPI cache RDMA registrations by address, and drop one when they see
//! `madvise` or `munmap` called on it. They get in the way by defining the symbol, by rewriting each
//! module's global offset table, or by overwriting the start of libc's function, and may do so at any
//! time. A purge that they missed would leave a network card using pages that the program has lost.
//!
//! So before each purge the heap looks at the code that the call would reach. Pages can only have
//! been registered before they were freed, so a hook that matters is in place by then.

use core::arch::asm;
// Not `crate::sync`: these are set at load, and publish nothing but code.
use core::sync::atomic::{self, Ordering::Relaxed};

use super::task::thread_id;
use crate::os::caller::{keeping_errno, uncancelled};
use crate::os::module::Module;
use crate::os::{Shield, pointer};

static SHIELD: atomic::AtomicPtr<Shield> = atomic::AtomicPtr::new(core::ptr::null_mut());
/// Whether some library defines a function of libc's that the heap's code may call.
static INTERPOSED: atomic::AtomicBool = atomic::AtomicBool::new(false);
/// The id of the thread that must not run a hook, or zero.
static BARRED: atomic::AtomicUsize = atomic::AtomicUsize::new(0);

/// Where this module's calls to the function go now. The compiler would take that for a constant.
macro_rules! target_of {
    ($function:literal) => {{
        let target: usize;
        // SAFETY: it reads an entry of the global offset table.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            asm!(
                concat!("mov {0}, qword ptr [rip + ", $function, "@GOTPCREL]"),
                out(reg) target,
                options(readonly, nostack, preserves_flags),
            );
            #[cfg(target_arch = "aarch64")]
            asm!(
                concat!("adrp {0}, :got:", $function),
                concat!("ldr {0}, [{0}, :got_lo12:", $function, "]"),
                out(reg) target,
                options(readonly, nostack, preserves_flags),
            );
        }
        target
    }};
}

/// Looks for the hooks that are made at load, and sets what [`call`] runs them under.
pub fn init(shield: &'static Shield) {
    SHIELD.store(core::ptr::from_ref(shield).cast_mut(), Relaxed);
    // The compiler puts calls to the string functions into any code, the reclaimer's too.
    let targets = [
        target_of!("madvise"),
        target_of!("munmap"),
        target_of!("memcpy"),
        target_of!("memmove"),
        target_of!("memset"),
        target_of!("memcmp"),
        target_of!("bcmp"),
    ];
    let is_libcs = |libc: Module, target| libc.segment_of(target).is_some() || is_plt_entry(target);
    let plain = Module::libc().is_none_or(|libc| targets.iter().all(|&to| is_libcs(libc, to)));
    INTERPOSED.store(!plain, Relaxed);
    if plain && are_present() && targets[..2].iter().any(|&target| is_plt_entry(target)) {
        // SAFETY: the ranges are empty. The calls make the loader fill in where the entries lead.
        unsafe {
            libc::madvise(core::ptr::null_mut(), 0, libc::MADV_NORMAL);
            libc::munmap(core::ptr::null_mut(), 0);
        }
    }
}

/// Whether `target` only stands for a function that is defined elsewhere. A program at a fixed
/// address has such an entry for each function whose address it takes.
#[cfg(target_env = "gnu")]
fn is_plt_entry(target: usize) -> bool {
    const RTLD_DL_SYMENT: libc::c_int = 1;
    let mut info = core::mem::MaybeUninit::uninit();
    let mut symbol: *const libc::Elf64_Sym = core::ptr::null();
    // SAFETY: both results are writable, and the symbol is null or in the module's table.
    unsafe {
        let target = pointer(target).cast();
        libc::dladdr1(target, info.as_mut_ptr(), (&raw mut symbol).cast(), RTLD_DL_SYMENT);
        symbol.as_ref().is_some_and(|symbol| symbol.st_shndx == 0)
    }
}

#[cfg(not(target_env = "gnu"))]
fn is_plt_entry(_target: usize) -> bool {
    false
}

/// Whether a call to `madvise` or `munmap` would run anything but the system call.
pub fn are_present() -> bool {
    // Only glibc's functions are known by sight.
    INTERPOSED.load(Relaxed)
        || cfg!(target_env = "gnu")
            && !(is_plain_call(target_of!("madvise"), libc::SYS_madvise)
                && is_plain_call(target_of!("munmap"), libc::SYS_munmap))
}

/// Whether the function at `code` starts by making the system call `number`, as glibc's do.
#[cfg(target_arch = "x86_64")]
fn is_plain_call(code: usize, number: libc::c_long) -> bool {
    const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
    let skip = |code, prefix: bool, len: usize| code + usize::from(prefix) * len;
    let body = |code| skip(code, starts_with(code, ENDBR64), 4);
    // An entry of a procedure linkage table is `jmp [rip + offset]`, perhaps with a `bnd` prefix.
    let mut code = body(code);
    let jump = skip(code, starts_with(code, [0xf2]), 1);
    if starts_with(jump, [0xff, 0x25]) {
        // SAFETY: the instruction has that operand, and itself reads that word.
        code = body(unsafe {
            let offset = pointer(jump + 2).cast::<i32>().read_unaligned() as isize;
            pointer((jump + 6).wrapping_add_signed(offset)).cast::<usize>().read_unaligned()
        });
    }
    // `mov eax, number` and `syscall`.
    starts_with(code, [0xb8, number as u8, 0, 0, 0, 0x0f, 0x05])
}

#[cfg(target_arch = "aarch64")]
fn is_plain_call(code: usize, number: libc::c_long) -> bool {
    const NOP: u32 = 0xd503_201f;
    const BTI_C: u32 = 0xd503_245f;
    const SVC: u32 = 0xd400_0001;
    let is_at = |code, instruction: u32| starts_with(code, instruction.to_le_bytes());
    let code = code + if is_at(code, NOP) || is_at(code, BTI_C) { 4 } else { 0 };
    let mov_x8 = 0xd280_0008 | (number as u32) << 5;
    is_at(code, mov_x8) && is_at(code + 4, SVC)
}

/// It stops at the first byte that differs, and so never reads past the end of a function.
fn starts_with<const N: usize>(code: usize, bytes: [u8; N]) -> bool {
    // SAFETY: code is readable. The read is volatile, since a hook may be being written there.
    (0..N).all(|at| unsafe { pointer(code + at).read_volatile() } == bytes[at])
}

/// Runs `work`, during which [`call`] refuses the calling thread. It is for one thread at a time.
pub(super) fn barred(work: impl FnOnce()) {
    let id = thread_id();
    BARRED.store(id, Relaxed);
    work();
    let _ = BARRED.compare_exchange(id, 0, Relaxed, Relaxed);
}

fn shield() -> Option<&'static Shield> {
    // SAFETY: the pointer is null or came from a static reference.
    unsafe { SHIELD.load(Relaxed).as_ref() }
}

/// Whether the calling thread may let pages go now. If that runs a hook, it must be neither the
/// reclaimer nor inside a hook already, which may hold a lock of its own.
pub fn allow_release() -> bool {
    !are_present()
        || BARRED.load(Relaxed) != thread_id() && !shield().is_some_and(|it| (it.is_inside)())
}

/// Runs a call to libc that a hook may take over, unless this thread is the reclaimer.
pub(super) fn call<T>(mut hooked: impl FnMut() -> T) -> Option<T> {
    if BARRED.load(Relaxed) == thread_id() {
        return None;
    }
    let mut result = None;
    let mut run = || result = Some(keeping_errno(|| uncancelled(&mut hooked)));
    match shield() {
        Some(shield) => (shield.run)(&mut run),
        None => run(),
    }
    result
}
