//! Reads the kernel's small text files into buffers on the stack.

use super::syscall::syscall;
use crate::os::Errno;
use crate::os::intercept::{self, Call};

/// The longest path, and the longest line that is passed on whole.
pub const BUFFER: usize = 1024;

/// Makes a system call, again if a signal cuts it short: a container may serve these files by FUSE.
fn uninterrupted(mut call: impl FnMut() -> Result<usize, Errno>) -> Option<usize> {
    loop {
        match call() {
            Err(Errno(libc::EINTR)) => {}
            result => return result.ok(),
        }
    }
}

/// A file that is open for reading.
pub struct File(usize);

impl File {
    /// Opens the path that `parts` spell together.
    pub fn open(parts: &[&[u8]]) -> Option<Self> {
        let mut path = [0u8; BUFFER + 1];
        let mut len = 0;
        for part in parts {
            path[..BUFFER].get_mut(len..len + part.len())?.copy_from_slice(part);
            len += part.len();
        }
        intercept::before(Call::Open).ok()?;
        let flags = libc::O_RDONLY | libc::O_CLOEXEC;
        // SAFETY: the last byte of `path` is still zero.
        uninterrupted(|| unsafe { syscall!(SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags) })
            .map(Self)
    }

    /// The bytes at `offset`, as many as the kernel gives at once.
    pub fn read_at<'a>(&self, buffer: &'a mut [u8], offset: usize) -> Option<&'a [u8]> {
        // SAFETY: the kernel writes no more than the buffer's length.
        let read = uninterrupted(|| unsafe {
            syscall!(SYS_pread64, self.0, buffer.as_mut_ptr(), buffer.len(), offset)
        })?;
        buffer.get(..read)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: `self` owns the descriptor.
        let _ = unsafe { syscall!(SYS_close, self.0) };
    }
}

/// Calls `visit` with each line of the file at `path`, cut to [`BUFFER`] bytes.
pub fn for_each_line(path: &[&[u8]], mut visit: impl FnMut(&[u8])) -> Option<()> {
    let file = File::open(path)?;
    let (mut chunk, mut line, mut len) = ([0; BUFFER], [0; BUFFER], 0);
    let mut offset = 0;
    loop {
        let bytes = file.read_at(&mut chunk, offset)?;
        offset += bytes.len();
        if bytes.is_empty() {
            return Some(());
        }
        for &byte in bytes {
            if byte == b'\n' {
                visit(&line[..len]);
                len = 0;
            } else if len < BUFFER {
                line[len] = byte;
                len += 1;
            }
        }
    }
}

pub fn parse(digits: &[u8]) -> Option<usize> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// The number that is the file's only line.
pub fn number(path: &[&[u8]]) -> Option<usize> {
    let mut number = None;
    for_each_line(path, |line| number = parse(line))?;
    number
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_another_thread_starts_inherits_no_file() {
        let file = File::open(&[b"/proc/self/", b"maps"]).unwrap();
        // SAFETY: the descriptor is open.
        assert_eq!(unsafe { libc::fcntl(file.0 as i32, libc::F_GETFD) }, libc::FD_CLOEXEC);
    }
}
