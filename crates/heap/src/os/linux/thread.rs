//! The reclaimer's thread: one that the kernel knows and libc does not.
//!
//! `pthread_create` takes the loader's locks, runs the program's wrappers, and makes libc lock every
//! stream from then on. A bare `clone` does none of that, so any call to the heap may make it. In
//! return, the thread never enters libc and has no thread-local storage.

use core::arch::asm;
// Not `crate::sync`: these are written at load, or publish only what the kernel has mapped.
use core::sync::atomic::{self, Ordering::Relaxed};
use core::time::Duration;

use super::syscall::{decode, syscall};
pub use super::task::process_id;
use super::{hooks, privileges, task};
use crate::os::intercept::{self, Call};
use crate::os::mapping::{Mapping, page_size};
use crate::os::{Backing, Errno, Kernel, Os};
use crate::sync::AtomicU32;

/// Whether libc counts the thread among the program's, and so waits for it at `pthread_exit`.
pub const IS_PTHREAD: bool = false;

/// The thread's one mapping: a guard page, the stack, and then zeros on both sides of its thread
/// pointer. Instrumented code that does read a thread-local finds those, and not another thread's.
const STACK_TOP: usize = 256 << 10;
const THREAD_POINTER: usize = 320 << 10;
const MAPPING: usize = 384 << 10;

/// Exactly those of `pthread_create`, since emulators and sandboxes accept no others.
const CLONE_FLAGS: libc::c_int = libc::CLONE_VM
    | libc::CLONE_FS
    | libc::CLONE_FILES
    | libc::CLONE_SIGHAND
    | libc::CLONE_THREAD
    | libc::CLONE_SYSVSEM
    | libc::CLONE_SETTLS
    | libc::CLONE_PARENT_SETTID
    | libc::CLONE_CHILD_CLEARTID;

/// How long a thread that has capabilities may take to see that the program has dropped them.
const PRIVILEGED_PAUSE: Duration = Duration::from_millis(100);

/// A bit for each of 4,096 CPUs.
type Cpus = [u64; 64];

/// The CPUs that the program had at load, before it pinned any thread.
static FIRST_CPUS: [atomic::AtomicU64; 64] = [const { atomic::AtomicU64::new(0) }; 64];

/// What the new thread knows about itself.
pub struct Thread {
    privileges: privileges::Watch,
    may_open_files: bool,
}

impl Thread {
    /// Whether it has a descriptor table of its own. A program may close or replace any descriptor
    /// in the shared one, trusting that no other thread opens one.
    pub fn may_open_files(&self) -> bool {
        self.may_open_files
    }

    /// Whether the program has given up something that this thread still has, or is about to.
    pub fn is_outdated(&self) -> bool {
        privileges::is_signalled(self.may_open_files) || !self.privileges.is_current()
    }

    /// The longest that it may go without asking [`is_outdated`](Self::is_outdated).
    pub fn longest_pause(&self) -> Duration {
        if self.privileges.is_privileged() { PRIVILEGED_PAUSE } else { Duration::MAX }
    }
}

/// Notes what later threads are to start with.
pub fn init() {
    FIRST_CPUS.iter().zip(own_cpus()).for_each(|(first, cpus)| first.store(cpus, Relaxed));
}

/// A byte of a page that every new process gets as zeros, or null before the first thread.
static FORK_MARK: atomic::AtomicPtr<atomic::AtomicBool> =
    atomic::AtomicPtr::new(core::ptr::null_mut());

fn fork_mark() -> Option<&'static atomic::AtomicBool> {
    // SAFETY: the pointer is null or to a page that is never unmapped.
    unsafe { FORK_MARK.load(Relaxed).as_ref() }
}

fn make_fork_mark() {
    if let Some(page) = Mapping::new(page_size()) {
        // SAFETY: the page is new, and the advice matters only to a child.
        unsafe {
            let _ = syscall!(SYS_madvise, page.0.addr, page.0.len, libc::MADV_WIPEONFORK);
            crate::os::pointer(page.0.addr).write(1);
        }
        FORK_MARK.store(crate::os::pointer(page.keep()).cast(), Relaxed);
    }
}

/// Records that the fork handler has run in this process.
pub fn note_fork() {
    fork_mark().into_iter().for_each(|mark| mark.store(true, Relaxed));
}

/// Whether this process is a copy of one that had a reclaimer, made with no fork handler. In a new
/// namespace it can have the same process id.
pub fn is_unnoted_fork() -> bool {
    fork_mark().is_some_and(|mark| !mark.load(Relaxed))
}

fn own_cpus() -> Cpus {
    let mut cpus = [0; 64];
    // SAFETY: the kernel writes no more than that size.
    let _ = unsafe { syscall!(SYS_sched_getaffinity, 0, size_of::<Cpus>(), &raw mut cpus) };
    cpus
}

/// Runs `call` with every signal blocked, unless they cannot be. A new thread inherits that.
pub fn without_signals(call: impl FnOnce()) {
    let (all, mut before) = (u64::MAX, 0u64);
    // SAFETY: the kernel reads and writes one word.
    unsafe {
        if syscall!(SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const all, &raw mut before, 8)
            .is_ok()
        {
            call();
            let _ = syscall!(SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const before, 0, 8);
        }
    }
}

/// What [`spawn`] leaves at the top of the new stack.
#[repr(C, align(16))]
struct Start {
    main: fn(&Thread),
    creator: usize,
    mapping: usize,
}

/// Starts a thread that runs `main`, which must neither enter libc nor use a thread-local.
pub fn spawn(main: fn(&Thread)) -> bool {
    let Some(mapping) =
        intercept::before(Call::StartThread).ok().and_then(|()| Mapping::new(MAPPING))
    else {
        return false;
    };
    Kernel.advise(mapping.0, Backing::Small);
    if fork_mark().is_none() {
        make_fork_mark();
    }
    let addr = mapping.0.addr;
    let (start, pointer) = (addr + STACK_TOP - size_of::<Start>(), addr + THREAD_POINTER);
    // SAFETY: the mapping is new, and the thread's alone once it exists.
    let started = unsafe {
        let _ = syscall!(SYS_mprotect, addr, page_size(), libc::PROT_NONE);
        // On x86-64 the thread pointer is read through itself.
        crate::os::pointer(pointer).cast::<usize>().write(pointer);
        let creator = task::thread_id();
        crate::os::pointer(start).cast::<Start>().write(Start { main, creator, mapping: addr });
        clone(start, pointer)
    };
    let Ok(thread) = started else { return false };
    mapping.keep();
    settle(thread);
    true
}

/// Takes from the new `thread` the CPUs and the priority that its creator chose for itself.
///
/// Each call is made only if it changes something, since many services forbid them.
fn settle(thread: usize) {
    let first: Cpus = core::array::from_fn(|index| FIRST_CPUS[index].load(Relaxed));
    let priority = 0;
    // SAFETY: the kernel only reads the set and the priority.
    unsafe {
        if own_cpus() != first {
            let _ = syscall!(SYS_sched_setaffinity, thread, size_of::<Cpus>(), &raw const first);
        }
        let policy = syscall!(SYS_sched_getscheduler, thread).map(|policy| policy as libc::c_int);
        if matches!(policy, Ok(libc::SCHED_FIFO | libc::SCHED_RR)) {
            let _ =
                syscall!(SYS_sched_setscheduler, thread, libc::SCHED_OTHER, &raw const priority);
        }
    }
}

/// Starts a thread in [`run`], and returns its id.
///
/// # Safety
///
/// A [`Start`] lies at `stack`, with room below it that nothing else uses.
unsafe fn clone(stack: usize, thread_pointer: usize) -> Result<usize, Errno> {
    let mut id = 0u32;
    let result: isize;
    // SAFETY: the caller's contract. The new thread leaves the block by a call that never returns,
    // with a null frame pointer to end its backtrace.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "xor ebp, ebp",
            "mov rdi, rsp",
            "call {run}",
            "2:",
            run = sym run,
            inlateout("rax") libc::SYS_clone as isize => result,
            in("rdi") CLONE_FLAGS as usize, in("rsi") stack, in("rdx") &raw mut id,
            in("r10") 0usize, in("r8") thread_pointer,
            lateout("rcx") _, lateout("r11") _,
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            "cbnz x0, 2f",
            "mov x29, xzr",
            "mov x0, sp",
            "bl {run}",
            "2:",
            run = sym run,
            in("x8") libc::SYS_clone,
            inlateout("x0") CLONE_FLAGS as isize => result,
            in("x1") stack, in("x2") &raw mut id, in("x3") thread_pointer, in("x4") 0usize,
        );
    }
    decode(result)
}

extern "C" fn run(start: &Start) -> ! {
    const CLOSE_RANGE_UNSHARE: usize = 2;
    // SAFETY: the name is terminated. With this flag, which takes Linux 5.9, only the descriptors
    // of a new table are closed.
    let may_open_files = unsafe {
        let _ = syscall!(SYS_prctl, libc::PR_SET_NAME, c"tensalloc".as_ptr());
        syscall!(SYS_close_range, 0, u32::MAX, CLOSE_RANGE_UNSHARE).is_ok()
    };
    let privileges = privileges::Watch::new(start.creator, may_open_files);
    hooks::barred(|| (start.main)(&Thread { privileges, may_open_files }));
    // SAFETY: the thread unmaps its own stack, and exits without touching it. It takes no signal.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall",
            "mov eax, {exit}",
            "xor edi, edi",
            "syscall",
            exit = const libc::SYS_exit,
            in("rax") libc::SYS_munmap, in("rdi") start.mapping, in("rsi") MAPPING,
            options(noreturn),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0",
            "mov x8, {exit}",
            "mov x0, xzr",
            "svc 0",
            exit = const libc::SYS_exit,
            in("x8") libc::SYS_munmap, in("x0") start.mapping, in("x1") MAPPING,
            options(noreturn),
        );
    }
}

fn timespec(time: Duration) -> libc::timespec {
    libc::timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos().into() }
}

/// Reads a clock. A failure reads as zero.
pub fn clock(id: libc::clockid_t) -> Duration {
    let mut time = timespec(Duration::ZERO);
    // SAFETY: `time` is writable.
    let _ = unsafe { syscall!(SYS_clock_gettime, id, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

pub fn sleep(time: Duration) {
    let time = timespec(time);
    // SAFETY: the kernel only reads the time.
    let _ = unsafe { syscall!(SYS_nanosleep, &raw const time, 0) };
}

/// Sleeps for `time`, unless `word` no longer holds `seen` or until [`wake`] is called on it.
pub fn sleep_unless_woken(word: &AtomicU32, seen: u32, time: Duration) {
    let (wait, limit) = (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG, timespec(time));
    // SAFETY: the kernel only reads the word and the limit.
    match unsafe { syscall!(SYS_futex, word.as_ptr(), wait, seen, &raw const limit) } {
        Ok(_) | Err(Errno(libc::ETIMEDOUT | libc::EAGAIN | libc::EINTR)) => {}
        Err(_) => sleep(time),
    }
}

pub fn wake(word: &AtomicU32) {
    let wake = libc::FUTEX_WAKE | libc::FUTEX_PRIVATE_FLAG;
    // SAFETY: the kernel only uses the word's address.
    let _ = unsafe { syscall!(SYS_futex, word.as_ptr(), wake, libc::c_int::MAX) };
}

pub fn is_main() -> bool {
    task::thread_id() == process_id()
}

/// How many threads the process has, or zero if that cannot be seen.
pub fn count() -> usize {
    // SAFETY: `stat` is plain integers, and stays zero if the call fails.
    let folder = unsafe {
        let mut folder: libc::stat = core::mem::zeroed();
        let path = c"/proc/self/task".as_ptr();
        let _ = syscall!(SYS_newfstatat, libc::AT_FDCWD, path, &raw mut folder, 0);
        folder
    };
    // A folder has two links, and one more for each folder inside it.
    (folder.st_nlink as usize).saturating_sub(2)
}
