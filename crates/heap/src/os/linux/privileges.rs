//! Notices when the program gives up a privilege that the reclaimer still has.
//!
//! The kernel keeps ids, capabilities and filters for each thread, and libc passes a change on only
//! to the threads that it knows. The reclaimer never changes its own: a thread with fewer privileges
//! than the others could be traced by users who may not trace the program. It ends instead, and the
//! next one inherits what the program has then.
//!
//! The kernel does not show a Landlock ruleset, but it shows the `prctl` that must come before one.

use super::syscall::syscall;
use super::{file, task};

/// The lines of a thread's `status` that say what it may do.
const LINES: [&[u8]; 6] = [b"Uid:", b"Gid:", b"Groups:", b"Cap", b"NoNewPrivs:", b"Seccomp"];

/// What one thread may do, as far as the kernel tells.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Privileges {
    /// The effective, permitted and inheritable sets. They can be had with no `/proc`.
    capabilities: [[u32; 3]; 2],
    /// A hash of the [`LINES`].
    status: u64,
}

impl Privileges {
    /// `None` if the thread has ended.
    fn of(thread: usize, may_open_files: bool) -> Option<Self> {
        const VERSION_3: u32 = 0x2008_0522;
        let mut header = [VERSION_3, thread as u32];
        let mut found = Self { capabilities: [[0; 3]; 2], status: 0 };
        // SAFETY: this version writes two sets of three words.
        let _ = unsafe { syscall!(SYS_capget, &raw mut header, &raw mut found.capabilities) };

        // A main thread that has exited stays listed, as a zombie.
        let mut is_zombie = false;
        if may_open_files {
            let mut digits = [0; 20];
            let path = [b"/proc/self/task/", decimal(thread, &mut digits), b"/status"];
            file::for_each_line(&path, |line| {
                is_zombie |= line.starts_with(b"State:\tZ");
                if LINES.iter().any(|key| line.starts_with(key)) {
                    found.status = line.iter().fold(found.status, fnv_1a);
                }
            });
        }
        (!is_zombie && !task::is_gone(thread)).then_some(found)
    }
}

fn fnv_1a(hash: u64, byte: &u8) -> u64 {
    (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
}

fn decimal(mut number: usize, digits: &mut [u8; 20]) -> &[u8] {
    let mut start = digits.len();
    while number > 0 {
        start -= 1;
        digits[start] = b'0' + (number % 10) as u8;
        number /= 10;
    }
    &digits[start..]
}

/// Whether a signal has been sent to the calling thread in particular, which blocks them all.
///
/// libcap's libpsx drops privileges by signalling every thread that `/proc` lists, and waits for each
/// to answer or exit.
pub fn is_signalled(may_open_files: bool) -> bool {
    let mut pending = 0u64;
    // SAFETY: the kernel writes one word.
    let _ = unsafe { syscall!(SYS_rt_sigpending, &raw mut pending, 8) };
    // That includes signals for the process as a whole, which only the file tells apart.
    let mut is_own = true;
    if pending != 0 && may_open_files {
        file::for_each_line(&[b"/proc/thread-self/status"], |line| {
            is_own &= line != b"SigPnd:\t0000000000000000";
        });
    }
    pending != 0 && is_own
}

/// Compares the calling thread with the thread that started it, and with the main thread.
pub struct Watch {
    creator: usize,
    may_open_files: bool,
    /// The same as the creator's were at the start.
    own: Option<Privileges>,
}

impl Watch {
    pub fn new(creator: usize, may_open_files: bool) -> Self {
        Self { creator, may_open_files, own: Privileges::of(task::thread_id(), may_open_files) }
    }

    /// Whether the calling thread has any capability.
    pub fn is_privileged(&self) -> bool {
        self.own.is_some_and(|own| own.capabilities != [[0; 3]; 2])
    }

    /// Whether one of the two still has just what the calling thread has.
    pub fn is_current(&self) -> bool {
        let is_alike = |thread| Privileges::of(thread, self.may_open_files) == self.own;
        is_alike(self.creator) || is_alike(task::process_id())
    }
}
