//! Where the heap is not ported, there is nothing to record.

use std::io;
use std::path::{Path, PathBuf};

pub fn start(_path: &Path) -> io::Result<()> {
    let message = "the heap is recorded only on Linux and macOS, on x86-64 and aarch64";
    Err(io::Error::new(io::ErrorKind::Unsupported, message))
}

pub fn stop() -> io::Result<Option<PathBuf>> {
    Ok(None)
}

pub fn step() {}
