//! Reads the kernel's small text files into buffers on the stack.

use crate::os::caller::last_error;

/// The longest path, and the longest line that is passed on whole.
pub const BUFFER: usize = 1024;

/// Makes a system call, again if a signal cuts it short: a container may serve these files by FUSE.
fn uninterrupted(mut call: impl FnMut() -> libc::c_long) -> Option<usize> {
    loop {
        match usize::try_from(call()) {
            Err(_) if last_error() == libc::EINTR => {}
            result => return result.ok(),
        }
    }
}

struct File(libc::c_int);

// Raw system calls, because libc's `open`, `read` and `close` are points where a thread can be
// cancelled, and unwinding must not start inside the heap.
impl File {
    /// Opens the path that `parts` spell together.
    fn open(parts: &[&[u8]]) -> Option<Self> {
        let mut path = [0u8; BUFFER + 1];
        let mut len = 0;
        for part in parts {
            path[..BUFFER].get_mut(len..len + part.len())?.copy_from_slice(part);
            len += part.len();
        }
        let flags = libc::O_RDONLY | libc::O_CLOEXEC;
        // SAFETY: the last byte of `path` is still zero.
        let open =
            || unsafe { libc::syscall(libc::SYS_openat, libc::AT_FDCWD, path.as_ptr(), flags) };
        uninterrupted(open).map(|fd| Self(fd as libc::c_int))
    }

    fn read<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        // SAFETY: the kernel writes no more than the buffer's length.
        let read = uninterrupted(|| unsafe {
            libc::syscall(libc::SYS_read, self.0, buffer.as_mut_ptr(), buffer.len())
        })?;
        buffer.get(..read)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        // SAFETY: `self` owns the descriptor.
        unsafe { libc::syscall(libc::SYS_close, self.0) };
    }
}

/// Calls `visit` with each line of the file at `path`, cut to [`BUFFER`] bytes.
pub fn for_each_line(path: &[&[u8]], mut visit: impl FnMut(&[u8])) -> Option<()> {
    let file = File::open(path)?;
    let (mut chunk, mut line, mut len) = ([0; BUFFER], [0; BUFFER], 0);
    loop {
        let bytes = file.read(&mut chunk)?;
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
