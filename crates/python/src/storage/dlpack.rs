//! DLPack capsules, both ways. A GPU storage is always ready on the legacy default stream.

use core::ptr;

use dlpark::ffi::DLDevice;
use dlpark::python::{CudaStreamRequest, DlpackExporter, ExportRequest, ImportedDlpack};
use dlpark::{DlpackFlags, legacy, versioned};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use tensalloc::Device;
use tensalloc::adapters::dlpack::Tensor;
use tensalloc::cuda::DriverError;
use tensalloc::internal::cuda::{Context, Event, StreamRef};
use tensalloc::storage::Stream;

use super::{Storage, owners};
use crate::error;

/// `CU_STREAM_PER_THREAD`.
const PER_THREAD_STREAM: usize = 2;

#[pyfunction]
pub fn from_capsule(capsule: &Bound<'_, PyCapsule>) -> PyResult<Storage> {
    let queue = Some(&owners::QUEUE);
    // SAFETY: DLPack makes the producer vouch for its memory, and the package has asked for it on
    // the default stream.
    let tensor = unsafe {
        match dlpark::python::from_dlpack(capsule.as_any().as_borrowed(), None, None)? {
            ImportedDlpack::Legacy(it) => Tensor::import_with(it, Stream::DEFAULT, queue),
            ImportedDlpack::Versioned(it) => Tensor::import_with(it, Stream::DEFAULT, queue),
        }
    };
    Ok(Storage::new(capsule.py(), tensor.map_err(error::from_tensor)?))
}

impl DlpackExporter for Storage {
    fn device(&self) -> DLDevice {
        match self.tensor.storage().device() {
            Device::Cuda(ordinal) => DLDevice::cuda(ordinal.into()),
            _ => DLDevice::CPU,
        }
    }

    fn flags(&self) -> DlpackFlags {
        if self.readonly() { DlpackFlags::READ_ONLY } else { DlpackFlags::empty() }
    }

    fn prepare_export(&self, _: Python<'_>, request: &ExportRequest<'_>) -> PyResult<()> {
        let (ordinal, stream) = match (self.tensor.storage().device(), request.cuda_stream()?) {
            (_, CudaStreamRequest::Omitted | CudaStreamRequest::NoSync)
            | (Device::Cuda(_), CudaStreamRequest::LegacyDefault) => return Ok(()),
            (Device::Cuda(ordinal), CudaStreamRequest::Pointer(stream)) => (ordinal, stream),
            (Device::Cuda(ordinal), _) => (ordinal, PER_THREAD_STREAM),
            _ => return Err(PyValueError::new_err("memory on the host has no stream")),
        };
        // SAFETY: DLPack makes the consumer vouch for its stream.
        unsafe { follow_default_stream(ordinal, stream) }.map_err(error::from_storage)
    }

    fn export_legacy(&self, _: Python<'_>) -> PyResult<legacy::Dlpack> {
        // SAFETY: this crate takes no slice of a storage.
        unsafe { self.tensor.export_mut_unchecked() }.map_err(error::from_tensor)
    }

    fn export_versioned(&self, _: Python<'_>) -> PyResult<versioned::Dlpack> {
        if self.readonly() {
            return Ok(self.tensor.export());
        }
        // SAFETY: as above.
        unsafe { self.tensor.export_mut_unchecked() }.map_err(error::from_tensor)
    }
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
