//! The device pools, for `python/tensalloc/_cuda.py` to hand to PyTorch and CuPy.

use core::ffi::c_int;
use core::ptr;
use std::collections::HashMap;

use pyo3::prelude::*;
use tensalloc::cuda::Pool;
use tensalloc::internal::cuda::device_count;
use tensalloc_hooks::{device, torch};

use crate::error;

/// Raises if there is no driver.
#[pyfunction]
pub fn cuda_device_count() -> PyResult<u16> {
    device_count().map_err(error::from_storage)
}

/// The addresses of the functions for PyTorch's pluggable allocator.
#[pyfunction]
pub fn torch_cuda_hooks() -> HashMap<&'static str, usize> {
    [
        ("alloc", torch::alloc as *const ()),
        ("free", torch::free as *const ()),
        ("record_stream", torch::record_stream as *const ()),
        ("empty_cache", empty_cache as *const ()),
    ]
    .map(|(name, function)| (name, function.expose_provenance()))
    .into()
}

extern "C" fn empty_cache() {
    for pool in (0..device_count().unwrap_or(0)).filter_map(Pool::existing) {
        pool.trim();
    }
}

/// `stream` must be a stream of the device, and stay one until the block is freed.
#[pyfunction]
pub fn cuda_allocate(
    py: Python<'_>,
    size: usize,
    ordinal: c_int,
    stream: usize,
) -> PyResult<usize> {
    py.detach(|| {
        // SAFETY: the package keeps the stream's object with the block.
        unsafe { device::allocate(size, ordinal, ptr::with_exposed_provenance_mut(stream)) }
            .map(|block| block.expose_provenance())
    })
    .map_err(error::from_storage)
}

/// Work that is queued later must not use the block.
#[pyfunction]
pub fn cuda_free(py: Python<'_>, address: usize, ordinal: c_int) -> PyResult<()> {
    // SAFETY: CuPy calls this with the block's last reference.
    py.detach(|| unsafe { device::free_on(ordinal, ptr::with_exposed_provenance_mut(address)) })
        .map_err(error::from_storage)
}
