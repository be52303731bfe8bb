//! `ctypes.resize` moves an object's memory, whatever buffers it has lent.

use core::ffi::c_int;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::Hold;
use super::latch::Latch;

/// The start of `CDataObject`.
#[repr(C)]
struct Data {
    object: ffi::PyObject,
    start: *mut u8,
    /// 1 if the memory is the object's own. `resize` refuses any other.
    needs_free: c_int,
}

/// Takes an instance of a ctypes type, and its `addressof`.
#[pyfunction]
pub fn hold_ctypes(object: &Bound<'_, PyAny>, address: usize) -> PyResult<Hold> {
    const LOW_BYTE: usize = if cfg!(target_endian = "little") { 0 } else { size_of::<c_int>() - 1 };

    let data = object.as_ptr().cast::<Data>();
    // SAFETY: the package passes only ctypes' objects, which are longer than a `Data`.
    unsafe {
        if (*data).start.addr() != address || !matches!((*data).needs_free, 0 | 1) {
            return Err(PyBufferError::new_err("this ctypes' objects are not laid out as known"));
        }
        Ok(Hold::new(Latch::new(object, (&raw mut (*data).needs_free).cast::<u8>().add(LOW_BYTE))))
    }
}
