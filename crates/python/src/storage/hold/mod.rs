//! Holds on memory that its owner could otherwise free under a storage.
//!
//! A buffer or a DLPack capsule keeps an object alive, but some objects can give up their memory
//! and live on. `python/tensalloc/_holds.py` finds them, and takes a hold of the right kind on each.

pub mod ctypes;
mod latch;
pub mod numpy;
pub mod shared;
pub mod torch;

use core::ptr::NonNull;

use pyo3::ffi;
use pyo3::prelude::*;
use tensalloc::adapters::dlpack::Tensor;
use tensalloc::storage::Deferred;

use super::{Storage, owners};
use crate::error;

/// Keeps some memory where it is, until it is dropped.
#[pyclass(frozen, module = "tensalloc._native")]
pub struct Hold {
    /// Its drop needs the GIL, and may run finalizers.
    _guard: Deferred<Box<dyn Send + Sync>>,
}

impl Hold {
    fn new(guard: impl Send + Sync + 'static) -> Self {
        Self { _guard: owners::QUEUE.defer(Box::new(guard)) }
    }
}

/// A reference for `owners::QUEUE`. pyo3 does not know that the queue is drained with the GIL, and
/// would put off dropping a `Py`.
struct Reference(*mut ffi::PyObject);

impl Reference {
    fn to(object: &Bound<'_, PyAny>) -> Self {
        Self(object.clone().into_ptr())
    }
}

// SAFETY: only its drop needs the GIL, and the queue sees to that.
unsafe impl Send for Reference {}
// SAFETY: nothing can be done with a shared one.
unsafe impl Sync for Reference {}

impl Drop for Reference {
    fn drop(&mut self) {
        // SAFETY: the reference is this value's, and this thread has the GIL.
        unsafe { ffi::Py_DecRef(self.0) };
    }
}

/// The elements of `storage` again, in a storage that keeps both it and `holds` alive.
#[pyfunction]
pub fn holding(storage: &Bound<'_, Storage>, holds: &Bound<'_, PyAny>) -> PyResult<Storage> {
    let memory = storage.get().tensor.storage();
    let owner = (memory.clone(), owners::QUEUE.defer(Reference::to(holds)));
    // SAFETY: the owner keeps those very bytes.
    unsafe { relocated(storage, memory.as_ptr(), owner) }
}

/// The bytes from a storage's lowest element to its highest, as an address and a length.
#[pyfunction]
pub fn extent(storage: &Storage) -> (usize, usize) {
    let memory = storage.tensor.storage();
    (memory.as_ptr().addr(), memory.len())
}

/// A storage like `storage`, whose bytes are at `start`.
///
/// # Safety
///
/// As many bytes as `storage` has are there, with the same access, while `owner` lives.
unsafe fn relocated(
    storage: &Bound<'_, Storage>,
    start: *mut u8,
    owner: impl Send + 'static,
) -> PyResult<Storage> {
    let old = &storage.get().tensor;
    let (memory, start) = (old.storage(), NonNull::new(start).expect("no storage is at null"));
    let builder = tensalloc::Storage::builder().device(memory.device());
    // SAFETY: the caller's contract.
    let memory = unsafe { builder.foreign(start, memory.len(), memory.access(), owner) }
        .map_err(error::from_storage)?;
    let new = Tensor::strided(memory, old.dtype(), old.shape(), old.strides(), old.offset());
    Ok(Storage::new(storage.py(), new.map_err(error::from_tensor)?))
}
