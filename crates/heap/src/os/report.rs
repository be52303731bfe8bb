//! Messages to standard error from code that must not allocate or lock.

use core::fmt::{self, Write};

use super::caller::{keeping_errno, last_error, uncancelled};

/// One line of text, cut short if it does not fit.
struct Line {
    bytes: [u8; 256],
    len: usize,
}

impl Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // The last byte is kept for the newline.
        let take = text.len().min(self.bytes.len() - 1 - self.len);
        self.bytes[self.len..][..take].copy_from_slice(&text.as_bytes()[..take]);
        self.len += take;
        Ok(())
    }
}

/// Writes `message` to standard error, in one system call.
#[cold]
pub fn warn(message: fmt::Arguments<'_>) {
    let mut line = Line { bytes: [b'\n'; 256], len: 0 };
    let _ = write!(line, "tensalloc: {message}");
    // SAFETY: the buffer holds the text and a newline after it.
    let write =
        || unsafe { libc::write(libc::STDERR_FILENO, line.bytes.as_ptr().cast(), line.len + 1) };
    keeping_errno(|| uncancelled(|| while write() < 0 && last_error() == libc::EINTR {}));
}

/// Ends the process because the program misused the heap at `addr`.
#[cold]
#[inline(never)]
pub fn fatal(what: &str, addr: usize) -> ! {
    warn(format_args!("{what} (address {addr:#x})"));
    std::process::abort()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_line_is_cut_before_its_newline() {
        let mut line = Line { bytes: [b'\n'; 256], len: 0 };
        (0..3).for_each(|_| line.write_str(&"x".repeat(100)).unwrap());
        assert_eq!((line.len, line.bytes[254], line.bytes[255]), (255, b'x', b'\n'));
    }
}
