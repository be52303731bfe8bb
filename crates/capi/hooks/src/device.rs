//! Blocks by pointer, from the process's pool for each GPU. Any thread may call, with no context.

use std::ffi::{c_int, c_void};

use tensalloc::cuda::{DriverError, DriverErrorKind, Pool};
use tensalloc::internal::cuda::unless_forked;
use tensalloc::storage::Error;

use crate::peers;
use crate::regions::current_pool;

/// The pool of the GPU with this ordinal, which the first call makes and registers. The other GPUs
/// that this has been called for can reach it, where the hardware allows.
#[inline]
pub fn pool(device: c_int) -> Result<&'static Pool, Error> {
    let ordinal = device.try_into().map_err(|_| Error::Unsupported("this device ordinal"))?;
    let pool = Pool::global(ordinal)?;
    peers::introduce(pool)?;
    Ok(pool)
}

pub(crate) fn owner(pointer: *mut c_void) -> Result<&'static Pool, Error> {
    // A forked child may not look in the pools, and would take every block for a stranger.
    unless_forked()?;
    Pool::owning(pointer.cast()).ok_or(Error::UnknownPointer(pointer.addr()))
}

/// A block for use on `stream`. Size 0 gives null.
///
/// # Safety
///
/// `stream` is null or a stream of the device, and stays valid until the block is freed.
pub unsafe fn allocate(
    size: usize,
    device: c_int,
    stream: *mut c_void,
) -> Result<*mut c_void, Error> {
    // SAFETY: the caller's contract.
    Ok(unsafe { current_pool(device)?.allocate_raw(size, stream) }?.cast())
}

/// Frees a block on the stream that it was allocated on. Null is ignored.
///
/// # Safety
///
/// As for [`Pool::free_raw`].
pub unsafe fn free(pointer: *mut c_void) -> Result<(), Error> {
    if pointer.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's contract.
    excuse_ending(owner(pointer).and_then(|pool| unsafe { pool.free_raw(pointer.cast()) }))
}

/// Keeps a block from reuse until the work that is on `stream` at its free is done. Null is ignored.
///
/// # Safety
///
/// `stream` is null or a stream, and stays valid until the block is freed.
pub unsafe fn record_stream(pointer: *mut c_void, stream: *mut c_void) -> Result<(), Error> {
    if pointer.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's contract.
    unsafe { owner(pointer)?.record_stream(pointer.cast(), stream) }
}

/// What kind of failure the driver reported, if the error is the driver's.
pub fn driver_error(error: &Error) -> Option<DriverErrorKind> {
    DriverError::of(error).map(DriverError::kind)
}

/// Destructors free blocks at exit and in forked children, where the driver is out of reach and
/// nothing is left to give back.
pub fn excuse_ending(result: Result<(), Error>) -> Result<(), Error> {
    match result.as_ref().err().and_then(driver_error) {
        Some(DriverErrorKind::Exiting | DriverErrorKind::Forked) => Ok(()),
        _ => result,
    }
}
