//! The DLPack protocol, both ways. A GPU storage is always ready on the legacy default stream.

use core::ptr;

use dlpark::ffi::{DLDevice, DLManagedTensor, DLManagedTensorVersioned};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tensalloc::Device;
use tensalloc::adapters::dlpack::Tensor;
use tensalloc::cuda::DriverError;
use tensalloc::internal::cuda::{Context, Event, StreamRef};
use tensalloc::storage::Stream;

use super::capsule::{self, Abi};
use super::{Storage, owners};
use crate::error;

/// What a consumer passes in place of a stream's handle.
const NO_ORDERING: isize = -1;
const LEGACY_DEFAULT_STREAM: isize = 1;

#[pyfunction]
pub fn from_capsule(capsule: &Bound<'_, PyCapsule>) -> PyResult<Storage> {
    let tensor = match import::<DLManagedTensorVersioned>(capsule)? {
        Some(tensor) => tensor,
        None => import::<DLManagedTensor>(capsule)?
            .ok_or_else(|| PyBufferError::new_err("the capsule holds no unused DLPack tensor"))?,
    };
    Ok(Storage::new(capsule.py(), tensor))
}

fn import<M: Abi>(capsule: &Bound<'_, PyCapsule>) -> PyResult<Option<Tensor>> {
    let tensor = capsule::take::<M>(capsule)?.map(|managed| {
        // SAFETY: DLPack makes the producer vouch for its memory, and the package has asked for it
        // on the default stream.
        unsafe { Tensor::import_with(managed, Stream::DEFAULT, Some(&owners::QUEUE)) }
    });
    tensor.transpose().map_err(error::from_tensor)
}

/// The device's type and ordinal, as DLPack numbers them.
pub fn device(tensor: &Tensor) -> (u32, i32) {
    let device = match tensor.storage().device() {
        Device::Cuda(ordinal) => DLDevice::cuda(ordinal.into()),
        _ => DLDevice::CPU,
    };
    (device.device_type.0, device.device_id)
}

/// A capsule for a consumer that will use the memory on `stream`.
pub fn export<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    stream: Option<isize>,
    versioned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    match (tensor.storage().device(), stream) {
        (_, None | Some(NO_ORDERING)) | (Device::Cuda(_), Some(LEGACY_DEFAULT_STREAM)) => {}
        (Device::Cuda(ordinal), Some(stream @ 2..)) => {
            // SAFETY: DLPack makes the consumer vouch for its stream.
            unsafe { follow_default_stream(ordinal, stream as usize) }
                .map_err(error::from_storage)?;
        }
        (device, Some(stream)) => {
            return Err(PyValueError::new_err(format!("{stream} is not a stream of {device}")));
        }
    }
    match (tensor.storage().access().is_writable(), versioned) {
        (true, true) => export_writable::<DLManagedTensorVersioned>(py, tensor),
        (true, false) => export_writable::<DLManagedTensor>(py, tensor),
        (false, true) => capsule::wrap(py, tensor.export()),
        (false, false) => {
            Err(PyBufferError::new_err("read-only memory needs a consumer of DLPack 1.0 or later"))
        }
    }
}

fn export_writable<'py, M: Abi>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: this crate takes no slice of a storage.
    capsule::wrap(py, unsafe { tensor.export_mut_unchecked::<M>() }.map_err(error::from_tensor)?)
}

/// Makes `stream` wait for what the default stream has been given so far.
///
/// # Safety
///
/// `stream` is a stream of the device.
unsafe fn follow_default_stream(ordinal: u16, stream: usize) -> Result<(), DriverError> {
    let context = Context::open(ordinal)?;
    let ready = Event::new(context)?;
    ready.record(StreamRef::legacy(context))?;
    // SAFETY: the caller's contract.
    unsafe { StreamRef::new(context, ptr::with_exposed_provenance_mut(stream)) }.wait(&ready)
}
