//! `tensalloc.Storage`.

pub mod buffer;
mod capsule;
pub mod dlpack;
pub mod dtype;
pub mod gil;
pub mod hold;
pub mod owners;

use core::ffi::c_int;

use dlpark::ffi::DLDataType;
use pyo3::exceptions::{PyBufferError, PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView, PyTuple};
use tensalloc::adapters::dlpack::Tensor;

use crate::{error, memory};

/// Counted memory on one device, with an element type and a shape.
///
/// `Storage(nbytes)` is that many zero bytes. PyTorch, NumPy and others take a storage without a
/// copy, by DLPack or the buffer protocol, and the memory lives as long as any of them uses it.
///
/// Read-only memory is lent as read-only, but PyTorch ignores the flag. `np.asarray` raises
/// `TypeError` for a storage on a GPU, or of a type that NumPy lacks. A GPU storage lives on the
/// default stream, and a consumer's stream is made to wait for that one. Keep the storage alive
/// until work on another stream is done.
#[pyclass(frozen, weakref, module = "tensalloc")]
pub struct Storage {
    tensor: Tensor,
    /// After `tensor`, whose drop may queue an owner.
    _release: ReleaseOwners,
}

struct ReleaseOwners;

impl Drop for ReleaseOwners {
    fn drop(&mut self) {
        // SAFETY: a `Storage` is made with the GIL, and handed straight to Python.
        owners::release(unsafe { Python::assume_attached() });
    }
}

impl Storage {
    pub fn new(py: Python<'_>, tensor: Tensor) -> Self {
        owners::release(py);
        Self { tensor, _release: ReleaseOwners }
    }

    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// Whether the elements lie in row-major order with no gaps.
    fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        let mut axes = self.tensor.shape().iter().zip(self.tensor.strides()).rev();
        self.tensor.shape().contains(&0)
            || axes.all(|(&len, &stride)| {
                let fits = len == 1 || stride == expected;
                expected *= len;
                fits
            })
    }

    fn first_element(&self) -> *mut u8 {
        self.tensor.storage().as_ptr().wrapping_add(self.tensor.offset())
    }
}

/// All of `storage`, as a row of bytes.
pub fn bytes_of(storage: tensalloc::Storage) -> PyResult<Tensor> {
    let len = storage.len() as i64;
    Tensor::new(storage, DLDataType::U8, &[len]).map_err(error::from_tensor)
}

pub fn size(name: &str, value: i64) -> PyResult<usize> {
    value.try_into().map_err(|_| PyValueError::new_err(format!("{name} is negative: {value}")))
}

#[pymethods]
impl Storage {
    #[new]
    #[pyo3(signature = (nbytes, device = "cpu"))]
    fn zeroed(py: Python<'_>, nbytes: i64, device: &str) -> PyResult<Self> {
        let (len, device) = (size("nbytes", nbytes)?, error::parse_device(device)?);
        memory::pool_of(device)?;
        // Their memory may be what this request needs.
        owners::release(py);
        let storage = py.detach(|| tensalloc::Storage::builder().device(device).zeroed(len));
        Ok(Self::new(py, bytes_of(storage.map_err(error::from_storage)?)?))
    }

    /// The same memory from `offset` bytes on, as row-major elements of `dtype`.
    ///
    /// Without a shape, it is one row of all those bytes. The storage must be contiguous.
    #[pyo3(signature = (dtype, shape = None, *, offset = 0))]
    fn view(
        &self,
        py: Python<'_>,
        dtype: &str,
        shape: Option<Vec<i64>>,
        offset: i64,
    ) -> PyResult<Self> {
        let element = dtype::parse(dtype)?;
        if !self.is_contiguous() {
            return Err(PyValueError::new_err("only a contiguous storage can be viewed"));
        }
        let start = self.tensor.offset();
        let rest = (self.tensor.storage().view(start..start + self.nbytes() as usize))
            .and_then(|whole| whole.view(size("offset", offset).unwrap_or(usize::MAX)..))
            .map_err(|_| {
                PyValueError::new_err(format!("offset {offset} is outside the storage"))
            })?;
        let (len, each) = (rest.len(), element.element_size());
        if !rest.as_ptr().addr().is_multiple_of(each) {
            return Err(PyValueError::new_err(format!("the memory is not aligned for {dtype}")));
        }
        if shape.is_none() && !len.is_multiple_of(each) {
            let why = format!("{len} bytes are not a whole number of {dtype}");
            return Err(PyValueError::new_err(why));
        }
        let shape = shape.unwrap_or_else(|| vec![(len / each) as i64]);
        Ok(Self::new(py, Tensor::new(rest, element, &shape).map_err(error::from_tensor)?))
    }

    /// The size of all the elements together.
    #[getter]
    fn nbytes(&self) -> u128 {
        let dtype = self.tensor.dtype();
        let count: u128 = self.tensor.shape().iter().map(|&len| len as u128).product();
        (count * u128::from(dtype.bits) * u128::from(dtype.lanes)).div_ceil(8)
    }

    /// The element type, such as "float32".
    #[getter]
    fn dtype(&self) -> String {
        dtype::name(self.tensor.dtype())
    }

    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.shape())
    }

    /// The step along each axis, in elements.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.strides())
    }

    /// "cpu", or "cuda:N".
    #[getter(device)]
    fn device_name(&self) -> String {
        self.tensor.storage().device().to_string()
    }

    /// Whether the memory's owner forbids writing.
    #[getter]
    fn readonly(&self) -> bool {
        !self.tensor.storage().access().is_writable()
    }

    /// Whether `multiprocessing` can send it without a copy.
    #[getter]
    fn shared(&self) -> bool {
        let memory = self.tensor.storage();
        crate::shared::segment_at(memory.as_ptr().addr(), memory.len().max(1)).is_some()
    }

    /// The address of the first element.
    fn data_ptr(&self) -> usize {
        self.first_element().expose_provenance()
    }

    fn __repr__(&self) -> String {
        let (dtype, shape, device) = (self.dtype(), self.tensor.shape(), self.device_name());
        format!("<tensalloc.Storage of {dtype}{shape:?} on {device}>")
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if copy == Some(true) || dl_device.is_some_and(|to| to != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err("a storage is only lent where it is, never copied"));
        }
        dlpack::export(py, &self.tensor, stream, max_version.is_some_and(|(major, _)| major >= 1))
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        dlpack::device(&self.tensor)
    }

    /// NumPy calls this when it is refused a buffer. It would otherwise make an array of objects.
    #[pyo3(signature = (dtype = None, *, copy = None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        let buffer = PyMemoryView::from(this).map_err(|refusal| {
            PyTypeError::new_err(format!("NumPy cannot take this storage: {}", refusal.value(py)))
        })?;
        // Only NumPy 2 passes `copy`, and only its `asarray` takes it.
        let options = PyDict::new(py);
        copy.map(|copy| options.set_item("copy", copy)).transpose()?;
        py.import("numpy")?.call_method("asarray", (buffer, dtype), Some(&options))
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        // SAFETY: Python passes room for a view.
        unsafe { buffer::lend(this, view, flags) }
    }

    unsafe fn __releasebuffer__(&self, view: *mut ffi::Py_buffer) {
        // SAFETY: Python passes a view that `lend` filled, once.
        unsafe { buffer::take_back(view) }
    }
}
