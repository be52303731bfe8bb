//! Shared memory is held by mapping it again, so that its owner may unmap it at any time.

use core::ffi::c_void;
use std::io;

use pyo3::prelude::*;

use super::relocated;
use crate::storage::Storage;

struct Mapping {
    start: *mut c_void,
    len: usize,
}

// SAFETY: a mapping belongs to the whole process.
unsafe impl Send for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's, and whatever points into it keeps this value alive.
        unsafe { libc::munmap(self.start, self.len) };
    }
}

/// The elements of `storage` in a second mapping of the same pages, or `None` if they are private.
/// The storage lies within one mapping, and is not empty.
#[pyfunction]
pub fn map_again(storage: &Bound<'_, Storage>) -> PyResult<Option<Storage>> {
    let memory = storage.get().tensor.storage();
    // SAFETY: the call has no precondition.
    let lead = memory.as_ptr().addr() % unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let (page, len) = (memory.as_ptr().wrapping_sub(lead), lead + memory.len());
    // SAFETY: with an old length of 0, the call only adds a mapping where there was none.
    let start = unsafe { libc::mremap(page.cast(), 0, len, libc::MREMAP_MAYMOVE) };
    if start == libc::MAP_FAILED {
        let error = io::Error::last_os_error();
        return if error.raw_os_error() == Some(libc::EINVAL) {
            Ok(None)
        } else {
            Err(error.into())
        };
    }
    // SAFETY: the new mapping has the same pages, with the same protection.
    unsafe { relocated(storage, start.cast::<u8>().add(lead), Mapping { start, len }) }.map(Some)
}
