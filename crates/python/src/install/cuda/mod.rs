//! The device pools, for `python/tensalloc/_cuda.py` to hand to PyTorch and CuPy.

mod ipc;
mod pinned;
mod pools;

use core::ffi::c_int;
use core::ptr;

use pyo3::prelude::*;
use tensalloc::internal::cuda::version;
use tensalloc_hooks::framework;

use crate::error;

/// Raises if there is no driver. It does not initialise the driver, after which a forked child could
/// not use it.
#[pyfunction]
pub fn cuda_driver_version() -> PyResult<u32> {
    version().map_err(error::from_storage)
}

/// The address of the functions that `python/tensalloc/_torch_cuda/pools.h` declares.
#[pyfunction]
pub fn torch_cuda_pools() -> usize {
    ptr::from_ref(&pools::POOLS).expose_provenance()
}

/// `stream` must be a stream of the device.
#[pyfunction]
pub fn cuda_allocate(
    py: Python<'_>,
    size: usize,
    ordinal: c_int,
    stream: usize,
) -> PyResult<usize> {
    py.detach(|| {
        // SAFETY: the package passes CuPy's current stream.
        unsafe { framework::allocate(size, ordinal, ptr::with_exposed_provenance_mut(stream)) }
            .map(|block| block.expose_provenance())
    })
    .map_err(error::from_storage)
}

/// Work that is queued later must not use the block.
#[pyfunction]
pub fn cuda_free(address: usize, ordinal: c_int) -> PyResult<()> {
    // SAFETY: CuPy calls this with the block's last reference.
    unsafe { framework::free(ordinal, ptr::with_exposed_provenance_mut(address)) }
        .map_err(error::from_storage)
}
