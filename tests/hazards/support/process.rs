//! Forks, threads and limits of a scenario's own process.

use std::ffi::c_void;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{io, mem, panic, ptr, thread};

/// Makes a panic on any thread end the process at once, and leaves no orphan if the runner dies.
pub fn end_on_panic_or_with_parent() {
    end_with_parent();
    // The closure has no size, so its box is not an allocation.
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        exit(101);
    }));
}

fn end_with_parent() {
    // SAFETY: this option takes one integer.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
}

fn exit(code: i32) -> ! {
    // SAFETY: ending the process has no precondition.
    unsafe { libc::_exit(code) }
}

/// Panics with `errno` unless a libc call returned zero.
#[track_caller]
pub fn check(result: libc::c_int) {
    assert!(result == 0, "result {result}: {}", io::Error::last_os_error());
}

/// Waits up to `seconds` for `condition`, with no call to the heap and next to no CPU time.
///
/// It counts naps, not the clock, so time for which the machine stood still is not held against
/// the heap.
pub fn idle_until(seconds: u32, mut condition: impl FnMut() -> bool) -> bool {
    const NAPS_PER_SECOND: u32 = 5;
    for _ in 0..seconds * NAPS_PER_SECOND {
        if condition() {
            return true;
        }
        thread::sleep(Duration::from_secs(1) / NAPS_PER_SECOND);
    }
    condition()
}

/// The ids of the process's threads, but for the caller's.
pub fn other_threads() -> Vec<libc::pid_t> {
    let id = |task: io::Result<std::fs::DirEntry>| task.ok()?.file_name().to_str()?.parse().ok();
    let all = std::fs::read_dir("/proc/self/task").unwrap().filter_map(id);
    // SAFETY: no preconditions.
    all.filter(|&id| id != unsafe { libc::gettid() }).collect()
}

/// Whether this process runs as root. If not, it says on stderr that the scenario is left out.
pub fn is_root() -> bool {
    // SAFETY: no preconditions.
    let is_root = unsafe { libc::geteuid() } == 0;
    if !is_root {
        eprintln!("left out: the scenario needs root");
    }
    is_root
}

/// Maps and writes `len` bytes past the heap, as a runtime with an allocator of its own does.
pub fn map_and_fill(len: usize, mut after_each_mib: impl FnMut()) {
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let start = super::kernel::map(ptr::null_mut(), len, access, 0).expect("mmap failed");
    for offset in (0..len).step_by(super::MIB) {
        // SAFETY: the bytes lie in the new mapping.
        unsafe { start.byte_add(offset).cast::<u8>().write_bytes(1, super::MIB.min(len - offset)) };
        after_each_mib();
    }
}

/// Puts this thread to sleep until the process ends.
pub fn sleep_for_good() -> ! {
    loop {
        thread::sleep(Duration::from_secs(3600));
    }
}

/// A forked child.
#[must_use]
pub struct Fork(libc::pid_t);

impl Fork {
    /// Runs `body` in a forked child, which then exits with the code that `body` returns.
    pub fn run(body: impl FnOnce() -> u8) -> Self {
        // SAFETY: the child uses the heap and libc, which both promise to survive a fork.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "fork: {}", io::Error::last_os_error());
        if pid == 0 {
            end_with_parent();
            exit(body().into());
        }
        Self(pid)
    }

    /// Waits for the child to end.
    pub fn wait(self) -> ExitStatus {
        let mut status = 0;
        // SAFETY: `status` is writable.
        assert_eq!(unsafe { libc::waitpid(self.0, &mut status, 0) }, self.0);
        ExitStatus::from_raw(status)
    }

    /// Waits for the child, which must succeed.
    #[track_caller]
    pub fn join(self) {
        let status = self.wait();
        assert!(status.success(), "the forked child ended with {status}");
    }
}

/// A thread that, unlike those of `std`, makes no call to the heap but those of its body.
pub struct BareThread(libc::pthread_t);

impl BareThread {
    pub fn spawn(body: fn()) -> Self {
        extern "C" fn start(body: *mut c_void) -> *mut c_void {
            // SAFETY: `spawn` passed a `fn()`.
            unsafe { mem::transmute::<*mut c_void, fn()>(body)() };
            ptr::null_mut()
        }
        // SAFETY: the attributes are initialised before use, and `start` gets what it expects.
        unsafe {
            let (mut thread, mut attributes) = (mem::zeroed(), mem::zeroed());
            check(libc::pthread_attr_init(&mut attributes));
            // Too small for a huge page, which would be counted against the heap.
            check(libc::pthread_attr_setstacksize(&mut attributes, 512 * super::KIB));
            check(libc::pthread_create(&mut thread, &attributes, start, body as *mut c_void));
            check(libc::pthread_attr_destroy(&mut attributes));
            Self(thread)
        }
    }

    /// Waits until the thread has run its last destructor.
    pub fn join(self) {
        // SAFETY: the thread is joinable, and is joined once.
        check(unsafe { libc::pthread_join(self.0, ptr::null_mut()) });
    }
}

/// What a resource limit counts.
#[derive(Clone, Copy)]
pub enum Limit {
    /// Every mapping: `ulimit -v`.
    AddressSpace,
    /// Private writable mappings, as strict overcommit does: `ulimit -d`.
    Data,
}

/// Sets this process's soft limit, no higher than its hard one.
pub fn set_limit(limit: Limit, bytes: usize) -> io::Result<()> {
    let resource = match limit {
        Limit::AddressSpace => libc::RLIMIT_AS,
        Limit::Data => libc::RLIMIT_DATA,
    };
    let mut limits = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limits` is valid for both calls.
    let failed = unsafe {
        libc::getrlimit(resource, &mut limits);
        limits.rlim_cur = limits.rlim_max.min(bytes as libc::rlim_t);
        libc::setrlimit(resource, &limits) != 0
    };
    if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
