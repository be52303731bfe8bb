//! An array's `__setstate__` frees its data, whatever views and buffers it has lent.
//!
//! An array frees through a memory handler of its own. So a borrowed array gets a *keeper* for a
//! handler, which passes every call on but puts off freeing that one block until the keeper itself
//! goes. The array has one reference to the keeper's capsule, and each storage another.

use core::ffi::{c_int, c_void};
use core::ptr;

use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::install::numpy::{CAPSULE_NAME, Handler};

/// `PyArrayObject_fields`, from NumPy 1.22 to any 2.x.
#[repr(C)]
struct Array {
    object: ffi::PyObject,
    data: *mut c_void,
    axes: c_int,
    shape_strides_base_and_type: [*mut c_void; 4],
    flags: c_int,
    weak_references_and_buffer_info: [*mut c_void; 2],
    handler: *mut ffi::PyObject,
}

const OWNS_DATA: c_int = 0x4;

/// Its `block` and `freed` change only with the GIL, which NumPy holds to free or resize an array.
#[repr(C)]
struct Keeper {
    /// First, so that the capsule's pointer and the handler's context are both the keeper.
    handler: Handler,
    capsule: *mut ffi::PyObject,
    /// The array's own handler, and a reference to the capsule that keeps that alive.
    inner: *const Handler,
    inner_capsule: *mut ffi::PyObject,
    block: *mut c_void,
    /// The size with which the array has freed the block.
    freed: Option<usize>,
}

/// Returns an object that keeps the data of `array` allocated, or `None` if the array does not
/// free it. The package passes only an `ndarray`, of a NumPy that it knows.
#[pyfunction]
pub fn hold_array<'py>(array: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (py, array) = (array.py(), array.as_ptr().cast::<Array>());
    // SAFETY: the array has these fields, and the GIL guards them. A capsule of that name holds a
    // handler, and one with that destructor a keeper.
    unsafe {
        // NumPy raises rather than free or resize data that has no handler.
        if (*array).flags & OWNS_DATA == 0 || (*array).handler.is_null() {
            return Ok(None);
        }
        let current = Bound::from_borrowed_ptr(py, (*array).handler);
        let inner = ffi::PyCapsule_GetPointer(current.as_ptr(), CAPSULE_NAME.as_ptr());
        let inner = inner.cast::<Handler>();
        if inner.is_null() {
            return Err(PyErr::fetch(py));
        }
        if (*inner).version != 1 {
            return Err(PyBufferError::new_err("the array's memory handler is not a known kind"));
        }
        let is_keeper = ffi::PyCapsule_GetDestructor(current.as_ptr())
            .is_some_and(|destructor| ptr::fn_addr_eq(destructor, DESTROY));
        if is_keeper && (*inner.cast::<Keeper>()).block == (*array).data {
            return Ok(Some(current));
        }
        let (name, context) = ((*inner).name, ptr::null_mut());
        let keeper = Box::into_raw(Box::new(Keeper {
            handler: Handler { name, version: 1, context, malloc, calloc, realloc, free },
            capsule: ptr::null_mut(),
            inner,
            inner_capsule: current.as_ptr(),
            block: (*array).data,
            freed: None,
        }));
        let capsule = ffi::PyCapsule_New(keeper.cast(), CAPSULE_NAME.as_ptr(), Some(DESTROY));
        let capsule = Bound::from_owned_ptr_or_err(py, capsule)
            .inspect_err(|_| drop(Box::from_raw(keeper)))?;
        ((*keeper).handler.context, (*keeper).capsule) = (keeper.cast(), capsule.as_ptr());
        // The array's reference to its old handler is now the keeper's.
        (*array).handler = capsule.clone().into_ptr();
        Ok(Some(capsule))
    }
}

/// A static, since a function may have several addresses.
static DESTROY: ffi::PyCapsule_Destructor = destroy;

/// # Safety
///
/// `capsule` is a keeper's, and is being freed.
unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
    // SAFETY: the caller's contract. Neither the array nor any storage uses a freed block any more.
    unsafe {
        let keeper = ffi::PyCapsule_GetPointer(capsule, CAPSULE_NAME.as_ptr());
        let keeper = Box::from_raw(keeper.cast::<Keeper>());
        if let Some(size) = keeper.freed {
            ((*keeper.inner).free)((*keeper.inner).context, keeper.block, size);
        }
        ffi::Py_DecRef(keeper.inner_capsule);
    }
}

/// # Safety
///
/// `keeper` is a live keeper.
unsafe extern "C" fn malloc(keeper: *mut c_void, size: usize) -> *mut c_void {
    // SAFETY: the caller's contract.
    unsafe {
        let inner = &*(*keeper.cast::<Keeper>()).inner;
        (inner.malloc)(inner.context, size)
    }
}

/// # Safety
///
/// As for [`malloc`].
unsafe extern "C" fn calloc(keeper: *mut c_void, count: usize, each: usize) -> *mut c_void {
    // SAFETY: the caller's contract.
    unsafe {
        let inner = &*(*keeper.cast::<Keeper>()).inner;
        (inner.calloc)(inner.context, count, each)
    }
}

/// # Safety
///
/// As for [`malloc`], and `block` is null or a live block of the inner handler.
unsafe extern "C" fn realloc(keeper: *mut c_void, block: *mut c_void, size: usize) -> *mut c_void {
    let keeper = keeper.cast::<Keeper>();
    // SAFETY: the caller's contract.
    unsafe {
        let (inner, is_kept) = (&*(*keeper).inner, block == (*keeper).block);
        if is_kept && ffi::Py_REFCNT((*keeper).capsule) > 1 {
            return ptr::null_mut();
        }
        let moved = (inner.realloc)(inner.context, block, size);
        if is_kept && !moved.is_null() {
            (*keeper).block = moved;
        }
        moved
    }
}

/// # Safety
///
/// As for [`realloc`].
unsafe extern "C" fn free(keeper: *mut c_void, block: *mut c_void, size: usize) {
    let keeper = keeper.cast::<Keeper>();
    // SAFETY: the caller's contract.
    unsafe {
        let inner = &*(*keeper).inner;
        if block == (*keeper).block {
            (*keeper).freed = Some(size);
        } else {
            (inner.free)(inner.context, block, size);
        }
    }
}
