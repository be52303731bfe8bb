//! Locks on single bytes of a file, by which the kernel says whether a party is still there.
//!
//! Each belongs to an open file description. So it lasts until every descriptor and mapping that came
//! from one `open` is gone, in whichever processes, and however they end.

use core::ffi::c_int;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

use rustix::io::Errno;

/// The byte that is locked to remove a segment's name.
pub const REMOVER: usize = 0;

/// The byte that is locked by the party to a ledger.
pub fn of_ledger(index: usize) -> usize {
    1 + index
}

/// Another description of `file`, which shares no lock with it.
pub fn reopen(file: &File) -> io::Result<File> {
    File::options().read(true).write(true).open(path_of(file))
}

pub fn path_of(file: &File) -> String {
    // Not `self`, whose descriptors are the main thread's: it may have others, or have exited.
    format!("/proc/thread-self/fd/{}", file.as_raw_fd())
}

/// Fails with `WOULDBLOCK` if another description has the lock.
pub fn try_lock(file: &File, byte: usize) -> Result<(), Errno> {
    control(file, libc::F_OFD_SETLK, libc::F_WRLCK, byte).map(drop)
}

pub fn unlock(file: &File, byte: usize) {
    // If it fails, the lock goes with the description.
    let _ = control(file, libc::F_OFD_SETLK, libc::F_UNLCK, byte);
}

/// Whether no other description has the lock.
pub fn is_free(file: &File, byte: usize) -> bool {
    control(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte) == Ok(libc::F_UNLCK)
}

/// Returns the kind of lock as the kernel left it.
fn control(file: &File, command: c_int, kind: c_int, byte: usize) -> Result<c_int, Errno> {
    // SAFETY: `flock` is plain integers, and the call touches nothing else.
    unsafe {
        let mut lock: libc::flock = core::mem::zeroed();
        (lock.l_type, lock.l_start, lock.l_len) = (kind as _, byte as _, 1);
        match libc::fcntl(file.as_raw_fd(), command, &raw mut lock) {
            0 => Ok(lock.l_type.into()),
            _ => Err(Errno::from_raw_os_error(errno::errno().0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A child that another thread forks has the description too.
    #[test]
    fn unlocking_frees_a_byte_while_its_description_is_still_open() {
        let file = tempfile::tempfile().unwrap();
        let other = reopen(&file).unwrap();
        try_lock(&file, 1).unwrap();
        assert!(!is_free(&other, 1) && is_free(&other, 2));
        unlock(&file, 1);
        assert!(is_free(&other, 1));
    }
}
