//! Blocks from a GPU's pool.

use std::ffi::c_void;

use tensalloc_hooks::device as pools;

use crate::boundary::{Out, returning, status};
use crate::device::DeviceCode;
use crate::error::{Failure, Status};

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_pool_alloc(
    device: DeviceCode,
    stream: *mut c_void,
    size: usize,
    out: Out<'_, c_void>,
) -> Status {
    returning(out, || {
        let advice = "the host has no pool: pass TENSALLOC_CUDA(ordinal), or use tensalloc_alloc";
        let ordinal = device.gpu()?.ok_or_else(|| Failure::invalid(advice))?;
        // SAFETY: the header's rule for streams.
        Ok(unsafe { pools::allocate(size, ordinal.into(), stream) }?)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_pool_free(block: *mut c_void) -> Status {
    // SAFETY: by the header, the block's uses are queued.
    status(|| Ok(unsafe { pools::free(block) }?))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_pool_record_stream(
    block: *mut c_void,
    stream: *mut c_void,
) -> Status {
    // SAFETY: the header's rule for streams.
    status(|| Ok(unsafe { pools::record_stream(block, stream) }?))
}
