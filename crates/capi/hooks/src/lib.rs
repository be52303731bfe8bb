//! GPU allocator hooks, for `libtensalloc.so` and the Python extension.
//!
//! Nothing here is exported by name. Each of those links its own copy, and so reaches the pools that
//! the rest of it uses.

#![cfg(unix)]

pub mod device;
mod exception;
mod peers;
pub mod torch;

use std::any::Any;
use std::fmt::Display;
use std::io::{self, Write};

/// Reports a failure in a hook that has no way to return it.
pub fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "tensalloc: {message}");
}

/// What to tell the caller of a panic that was caught at the boundary.
pub fn describe_panic(payload: &(dyn Any + Send)) -> String {
    let owned = payload.downcast_ref::<String>().map(String::as_str);
    let text = owned.or_else(|| payload.downcast_ref::<&str>().copied());
    format!("internal error: {}", text.unwrap_or("a panic"))
}
