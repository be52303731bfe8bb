//! The capsules in which DLPack's tensors travel through Python.
//!
//! dlpark can do this too, but only by linking pyo3 into `tensalloc` itself. pyo3 implements
//! comparisons for the integer types, which breaks type inference in code that knows nothing of it.

use core::ffi::CStr;

use dlpark::ffi::{DLManagedTensor, DLManagedTensorVersioned};
use dlpark::{Managed, ManagedTensorBase};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// One of DLPack's two ABIs.
pub trait Abi: ManagedTensorBase + Sized {
    /// The name of a capsule that owns its tensor.
    const NAME: &CStr;
    /// Its name once a consumer has taken the tensor.
    const USED: &CStr;
}

impl Abi for DLManagedTensor {
    const NAME: &CStr = c"dltensor";
    const USED: &CStr = c"used_dltensor";
}

impl Abi for DLManagedTensorVersioned {
    const NAME: &CStr = c"dltensor_versioned";
    const USED: &CStr = c"used_dltensor_versioned";
}

pub fn wrap<M: Abi>(py: Python<'_>, tensor: Managed<M>) -> PyResult<Bound<'_, PyAny>> {
    unsafe extern "C" fn drop_unless_taken<M: Abi>(capsule: *mut ffi::PyObject) {
        // SAFETY: under its first name the capsule owns the tensor. Neither call raises.
        unsafe {
            if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
                let tensor = ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr());
                drop(Managed::<M>::from_raw(tensor.cast()));
            }
        }
    }

    let tensor = tensor.into_raw();
    // SAFETY: the name is static. The tensor is the capsule's, or still ours if none was made.
    unsafe {
        let capsule =
            ffi::PyCapsule_New(tensor.cast(), M::NAME.as_ptr(), Some(drop_unless_taken::<M>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| drop(Managed::from_raw(tensor)))
    }
}

/// Takes the tensor, if the capsule owns one of this ABI.
pub fn take<M: Abi>(capsule: &Bound<'_, PyCapsule>) -> PyResult<Option<Managed<M>>> {
    let Ok(tensor) = capsule.pointer_checked(Some(M::NAME)) else {
        return Ok(None);
    };
    // SAFETY: the capsule is valid, so renaming cannot fail, and that makes its tensor ours.
    let taken = unsafe {
        ffi::PyCapsule_SetName(capsule.as_ptr(), M::USED.as_ptr());
        Managed::from_raw(tensor.as_ptr().cast())
    };
    taken.map(Some).map_err(|error| PyBufferError::new_err(error.to_string()))
}
