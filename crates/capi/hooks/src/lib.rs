//! GPU allocator hooks, for `libtensalloc.so` and the Python extension.
//!
//! Nothing here is exported by name. Each of those links its own copy, and so reaches the pools that
//! the rest of it uses.

#![cfg(unix)]

pub mod device;
mod exception;
pub mod framework;
mod library;
mod peers;
pub mod regions;
pub mod torch;

use std::any::Any;
use std::fmt::Display;
use std::io::{Cursor, Write};

pub use library::Library;

/// Reports a failure in a hook that has no way to return it.
///
/// It makes one write, so that threads' lines stay apart with no lock for a forked child to inherit.
pub fn warn(message: impl Display) {
    let mut line = [b'\n'; 1024];
    let [text @ .., _] = &mut line;
    let mut text = Cursor::new(&mut text[..]);
    // What does not fit is cut off.
    let _ = write!(text, "tensalloc: {message}");
    let len = text.position() as usize + 1;
    // SAFETY: the buffer holds the text and a newline after it.
    unsafe {
        // A thread can be cancelled in libc's `write`, and that must not unwind through Rust.
        #[cfg(target_os = "linux")]
        libc::syscall(libc::SYS_write, libc::STDERR_FILENO, line.as_ptr(), len);
        #[cfg(not(target_os = "linux"))]
        libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), len);
    }
}

/// What to tell the caller of a panic that was caught at the boundary.
pub fn describe_panic(payload: &(dyn Any + Send)) -> String {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    let text = owned.or_else(|| payload.downcast_ref::<&str>().copied());
    format!("internal error: {}", text.unwrap_or("a panic"))
}
