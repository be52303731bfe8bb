//! Taking over the frameworks' allocators. An installer that cannot verify what it finds raises
//! `RuntimeError`, and has changed nothing.

pub mod c10;
pub mod cuda;
pub mod numpy;
pub mod torch;

use core::ffi::c_void;

use pyo3::prelude::*;
use tensalloc::internal::global;

/// Whether the process runs on `libtensalloc_preload.so`, whose heap this module then uses.
#[pyfunction]
pub fn is_preloaded() -> bool {
    global::is_preloaded()
}

/// Tells the heap's blocks from those that a framework allocated before it was taken over.
#[inline]
fn is_ours(block: *mut c_void) -> bool {
    global::usable_size(block.cast()).is_some()
}
