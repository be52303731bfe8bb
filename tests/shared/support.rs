//! Child processes, scratch directories, and a look at what the process holds.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getegid, geteuid, getrlimit, setrlimit};
use tensalloc::Storage;
use tensalloc::shared::{Namespace, Pool};

pub const MINUTE: Duration = Duration::from_secs(60);

/// An empty directory on tmpfs, and the process to itself: a child of another test would inherit,
/// and so hold, this one's segments.
pub struct Scratch {
    pub path: PathBuf,
    pub namespace: Namespace,
    _alone: MutexGuard<'static, ()>,
}

impl Scratch {
    pub fn new() -> Self {
        static ALONE: Mutex<()> = Mutex::new(());
        let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
        let path = PathBuf::from(format!("/dev/shm/tensalloc-test-{}", std::process::id()));
        fs::create_dir(&path).unwrap();
        Self { namespace: Namespace::at(&path), path, _alone }
    }

    pub fn file(&self, segment: &str) -> PathBuf {
        self.path.join(format!("tensalloc.{segment}"))
    }

    pub fn entries(&self) -> usize {
        fs::read_dir(&self.path).unwrap().count()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.path).unwrap();
    }
}

/// A forked process, killed on drop.
pub struct Child(libc::pid_t);

impl Child {
    /// Runs `body` in a child. The parent drops it unrun, with whatever it has captured by value.
    pub fn fork(body: impl FnOnce()) -> Self {
        // SAFETY: libc and tensalloc both make their own state safe to use after a fork, and the
        // child leaves by `_exit`. The alarm turns a hang into a failure.
        unsafe {
            match libc::fork() {
                -1 => panic!("fork: {}", std::io::Error::last_os_error()),
                0 => {
                    libc::alarm(100);
                    // The test harness would keep the message in this process's memory.
                    panic::set_hook(Box::new(|info| drop(writeln!(std::io::stderr(), "{info}"))));
                    libc::_exit(panic::catch_unwind(AssertUnwindSafe(body)).is_err().into())
                }
                pid => Self(pid),
            }
        }
    }

    /// Waits for the child to succeed.
    #[track_caller]
    pub fn join(mut self) {
        assert_eq!(self.wait(), 0, "the child failed");
    }

    /// Kills a child that must still be running.
    #[track_caller]
    pub fn kill(mut self) {
        assert_eq!(self.stop(), libc::SIGKILL, "the child had already ended");
    }

    fn stop(&mut self) -> i32 {
        // SAFETY: the process is our child, and has not been waited for.
        unsafe { libc::kill(self.0, libc::SIGKILL) };
        self.wait()
    }

    fn wait(&mut self) -> i32 {
        let (pid, mut status) = (std::mem::take(&mut self.0), 0);
        // SAFETY: `status` is valid to write.
        assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
        status
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if self.0 != 0 {
            self.stop();
        }
    }
}

pub fn sleep_until_killed() -> ! {
    loop {
        std::thread::sleep(MINUTE);
    }
}

pub fn read(storage: &Storage) -> &[u8] {
    // SAFETY: the tests write a storage only before they pass it on, or while the reader waits.
    unsafe { storage.as_slice_unchecked() }.unwrap()
}

pub fn fill(storage: &Storage, byte: u8) {
    // SAFETY: as for `read`.
    unsafe { storage.as_ptr().write_bytes(byte, storage.len()) }
}

pub fn marked(pool: &Pool, len: usize, mark: u8) -> Storage {
    let storage = pool.zeroed(len).unwrap();
    fill(&storage, mark);
    storage
}

pub fn is_all(storage: &Storage, byte: u8) -> bool {
    read(storage) == vec![byte; storage.len()]
}

/// Whether the pool's next storage of that length is at `address`.
pub fn is_reused(pool: &Pool, address: *mut u8, len: usize) -> bool {
    pool.for_overwrite(len).unwrap().as_ptr() == address
}

pub fn eventually(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < MINUTE, "{:?}", held());
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// What this process has of segments.
#[derive(Debug, Default, PartialEq)]
pub struct Held {
    pub descriptors: usize,
    pub mappings: usize,
    pub bytes: u64,
}

pub fn held() -> Held {
    let is_segment = |name: &str| name.contains("memfd:tensalloc") || name.contains("/dev/shm/");
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let mut held =
        Held { mappings: maps.lines().filter(|l| is_segment(l)).count(), ..Held::default() };
    let mut seen = std::collections::HashSet::new();
    for entry in fs::read_dir("/proc/self/fd").unwrap() {
        let path = entry.unwrap().path();
        if fs::read_link(&path).is_ok_and(|target| is_segment(&target.to_string_lossy())) {
            held.descriptors += 1;
            if let Some(file) = fs::metadata(&path).ok().filter(|file| seen.insert(file.ino())) {
                held.bytes += file.blocks() * 512;
            }
        }
    }
    held
}

/// Sets a soft limit. For children only.
pub fn set_limit(resource: Resource, limit: u64) {
    let limits = Rlimit { current: Some(limit), ..getrlimit(resource) };
    setrlimit(resource, limits).unwrap();
}

/// Mounts a tmpfs of `size` over `path`, in namespaces of this process's own, if the system lets
/// it. For children only.
pub fn mount_private_tmpfs(path: &Path, size: &std::ffi::CStr) -> std::io::Result<()> {
    let check = |status| {
        if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
    };
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    // SAFETY: the call takes no pointers.
    check(unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS) })?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("0 {uid} 1"))?;
    fs::write("/proc/self/gid_map", format!("0 {gid} 1"))?;
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    let tmpfs = c"tmpfs".as_ptr();
    // SAFETY: all four strings end in NUL.
    check(unsafe { libc::mount(tmpfs, path.as_ptr(), tmpfs, 0, size.as_ptr().cast()) })
}

/// Makes every later `fallocate` fail as on a full file system. For children only.
pub fn refuse_room() {
    fail_fallocate(0, libc::ENOSPC);
}

/// Makes every later `fallocate` of over `len` bytes, and under 4 GiB, fail. For children only.
pub fn fail_fallocate(len: u32, errno: i32) {
    // The low half of the fourth argument.
    let len_at = core::mem::offset_of!(libc::seccomp_data, args) as u32 + 3 * 8;
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 3, libc::SYS_fallocate as u32),
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, len_at),
        step(libc::BPF_JMP | libc::BPF_JGT, 1, len),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | errno as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the calls only read the program, and restrict only this process.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program), 0);
    }
}

/// Asserts that a result is an error that matches a pattern.
macro_rules! assert_error {
    ($result:expr, $pattern:pat) => {
        match $result.map(drop) {
            Err($pattern) => {}
            other => panic!("expected {}, got {other:?}", stringify!($pattern)),
        }
    };
}
pub(crate) use assert_error;
