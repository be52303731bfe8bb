//! Blocks for PyTorch and CuPy. Any thread may call, with no context.
//!
//! As in their own allocators, a freed block goes back to its stream's handle with no lock and no driver
//! call, so that stream may be gone by then.

use std::ffi::{c_int, c_void};

use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::Captures;
use tensalloc::storage::Error;

use crate::device::{excuse_ending, owner};
use crate::regions::current_pool;

/// A block for use on `stream`. Size 0 gives null.
///
/// # Safety
///
/// `stream` is null or a stream of the device.
#[inline]
pub unsafe fn allocate(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> Result<*mut c_void, Error> {
    // SAFETY: the caller's contract.
    Ok(unsafe { current_pool(device)?.allocate_pointer(size, stream, Captures::Unannounced) }?
        .cast())
}

/// Frees a block, which is most likely on `device`. Null is ignored.
///
/// # Safety
///
/// As for [`Pool::free_pointer`].
#[inline]
pub unsafe fn free(device: c_int, pointer: *mut c_void) -> Result<(), Error> {
    if pointer.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's contract.
    let free = |pool: &Pool| unsafe { pool.free_pointer(pointer.cast()) };
    excuse_ending(match device.try_into().ok().and_then(Pool::existing).map(free) {
        None | Some(Err(Error::UnknownPointer(_))) => owner(pointer).and_then(free),
        Some(result) => result,
    })
}
