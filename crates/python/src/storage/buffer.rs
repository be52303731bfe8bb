//! The buffer protocol, both ways.

use core::ffi::{CStr, c_char, c_int};
use core::ptr::{self, NonNull};
use core::slice;

use dlpark::ffi::DLDataType;
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;
use tensalloc::Device;
use tensalloc::adapters::dlpack::Tensor;
use tensalloc::storage::{ALIGN, Access};

use super::{Storage, dtype, owners};
use crate::error;

/// A view of another object's memory, which that object may not free or move meanwhile.
struct Borrowed(NonNull<ffi::Py_buffer>);

// SAFETY: only its drop needs the GIL, and `owners::QUEUE` sees to that.
unsafe impl Send for Borrowed {}

impl Borrowed {
    fn of(object: &Bound<'_, PyMemoryView>) -> PyResult<Self> {
        let view = Self(Box::leak(Box::new(ffi::Py_buffer::new())).into());
        // SAFETY: there is room for the view. If this fails, it stays without an object.
        match unsafe {
            ffi::PyObject_GetBuffer(object.as_ptr(), view.0.as_ptr(), ffi::PyBUF_RECORDS_RO)
        } {
            0 => Ok(view),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    fn raw(&self) -> &ffi::Py_buffer {
        // SAFETY: the box from `of`.
        unsafe { self.0.as_ref() }
    }

    /// The element type, the shape, and the strides in elements. Items that DLPack cannot describe
    /// become one row of bytes.
    fn layout(&self) -> PyResult<(DLDataType, Vec<i64>, Vec<i64>)> {
        let view = self.raw();
        let axes = |first: *mut isize| match view.ndim {
            0 => &[][..],
            // SAFETY: a memoryview gives a length and a stride for each axis.
            count => unsafe { slice::from_raw_parts(first, count as usize) },
        };
        let (shape, strides) = (axes(view.shape), axes(view.strides));
        // SAFETY: a memoryview gives a format when it is asked for one.
        let format = unsafe { CStr::from_ptr(view.format) };
        if dtype::holds_objects(format) {
            return Err(PyBufferError::new_err("a storage cannot hold Python objects"));
        }
        match dtype::from_format(format, view.itemsize as usize) {
            Some(dtype)
                if strides.iter().all(|step| step.checked_rem(view.itemsize) == Some(0)) =>
            {
                let strides = strides.iter().map(|step| (step / view.itemsize) as i64);
                Ok((dtype, shape.iter().map(|&len| len as i64).collect(), strides.collect()))
            }
            _ if is_contiguous(view, b'C') => Ok((DLDataType::U8, vec![view.len as i64], vec![1])),
            _ => Err(PyBufferError::new_err(format!(
                "items of format {format:?} at these strides cannot be shared: make them contiguous"
            ))),
        }
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // SAFETY: the box from `of`, and this thread has the GIL.
        unsafe {
            ffi::PyBuffer_Release(self.0.as_ptr());
            drop(Box::from_raw(self.0.as_ptr()));
        }
    }
}

#[pyfunction]
pub fn from_buffer(object: &Bound<'_, PyMemoryView>) -> PyResult<Storage> {
    let borrowed = Borrowed::of(object)?;
    let (dtype, shape, strides) = borrowed.layout()?;
    let view = borrowed.raw();
    let access = if view.readonly == 0 { Access::Shared } else { Access::SharedReadOnly };
    let reach = |sign: i64| -> usize {
        let steps = shape.iter().zip(&strides).map(|(len, step)| (len - 1) * (step * sign).max(0));
        steps.sum::<i64>() as usize * dtype.element_size()
    };
    let (start, before, len) = match view.len {
        0 => (ptr::without_provenance_mut(ALIGN), 0, 0),
        _ => {
            let (before, after) = (reach(-1), reach(1) + dtype.element_size());
            (view.buf.cast::<u8>().wrapping_sub(before), before, before + after)
        }
    };
    let start = NonNull::new(start).ok_or_else(|| PyBufferError::new_err("the buffer is null"))?;
    let owner = owners::QUEUE.defer(borrowed);
    // SAFETY: the range runs from the view's lowest item to its highest, and lives as long as it.
    let storage = unsafe { tensalloc::Storage::builder().foreign(start, len, access, owner) };
    let tensor =
        Tensor::strided(storage.map_err(error::from_storage)?, dtype, &shape, &strides, before);
    Ok(Storage::new(object.py(), tensor.map_err(error::from_tensor)?))
}

/// Fills `target` as `flags` ask, or leaves it without an object.
///
/// # Safety
///
/// `target` has room for a view.
pub unsafe fn lend(
    object: Bound<'_, Storage>,
    target: *mut ffi::Py_buffer,
    flags: c_int,
) -> PyResult<()> {
    // SAFETY: the caller's contract.
    unsafe { target.write(ffi::Py_buffer::new()) };
    let (storage, mut view) = (object.get(), ffi::Py_buffer::new());
    let (tensor, wants) = (&storage.tensor, |flag| flags & flag == flag);
    let refuse = |why: &str| Err(PyBufferError::new_err(format!("{}: {why}", storage.dtype())));
    if tensor.storage().device() != Device::Host {
        return refuse("memory on a GPU is no buffer; use DLPack");
    }
    if wants(ffi::PyBUF_WRITABLE) && storage.readonly() {
        return refuse("the storage is read-only");
    }
    let format = dtype::format(tensor.dtype());
    if format.is_none() && wants(ffi::PyBUF_FORMAT) || !tensor.dtype().bits.is_multiple_of(8) {
        return refuse("the buffer protocol has no such type; use DLPack, or a view of uint8");
    }
    let Ok(len) = storage.nbytes().try_into() else {
        return refuse("the storage has too many elements for a buffer");
    };
    view.buf = storage.first_element().cast();
    view.len = len;
    view.itemsize = tensor.dtype().element_size() as isize;
    view.readonly = storage.readonly().into();
    view.ndim = tensor.shape().len() as c_int;

    // The strides of an axis of one element, or of no elements, can be anything.
    let strides = tensor.strides().iter().map(|&step| (step as isize).wrapping_mul(view.itemsize));
    let mut axes: Vec<_> = tensor.shape().iter().map(|&len| len as isize).chain(strides).collect();
    if view.ndim > 0 {
        view.shape = axes.as_mut_ptr();
        view.strides = view.shape.wrapping_add(tensor.shape().len());
    }
    let orders = [
        (b'C', wants(ffi::PyBUF_C_CONTIGUOUS) || !wants(ffi::PyBUF_STRIDES)),
        (b'F', wants(ffi::PyBUF_F_CONTIGUOUS)),
        (b'A', wants(ffi::PyBUF_ANY_CONTIGUOUS)),
    ];
    if orders.iter().any(|&(order, wanted)| wanted && !is_contiguous(&view, order)) {
        return refuse("the storage is not contiguous");
    }
    if !wants(ffi::PyBUF_STRIDES) {
        view.strides = ptr::null_mut();
    }
    if !wants(ffi::PyBUF_ND) {
        (view.ndim, view.shape) = (1, ptr::null_mut());
    }
    if let Some(format) = format.filter(|_| wants(ffi::PyBUF_FORMAT)) {
        view.format = format.as_ptr().cast_mut();
    }
    view.internal = Box::into_raw(Box::new(axes)).cast();
    view.obj = object.into_ptr();
    // SAFETY: the caller's contract.
    unsafe { target.write(view) };
    Ok(())
}

/// # Safety
///
/// [`lend`] filled `view`, and it is not used again.
pub unsafe fn take_back(view: *mut ffi::Py_buffer) {
    // SAFETY: the caller's contract.
    drop(unsafe { Box::from_raw((*view).internal.cast::<Vec<isize>>()) });
}

fn is_contiguous(view: &ffi::Py_buffer, order: u8) -> bool {
    // SAFETY: both callers pass a view with its shape and strides.
    unsafe { ffi::PyBuffer_IsContiguous(view, order as c_char) != 0 }
}
