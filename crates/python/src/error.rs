//! Which Python exception each error becomes.

use pyo3::PyErr;
use pyo3::exceptions::{PyBufferError, PyMemoryError, PyRuntimeError, PyValueError};
use tensalloc::adapters::dlpack;
use tensalloc::{Device, storage};

pub fn from_storage(error: impl Into<storage::Error>) -> PyErr {
    let error = error.into();
    let message = error.to_string();
    match error {
        storage::Error::OutOfMemory(_) => PyMemoryError::new_err(message),
        storage::Error::InvalidLayout { .. } | storage::Error::UnknownPointer(_) => {
            PyValueError::new_err(message)
        }
        _ => PyRuntimeError::new_err(message),
    }
}

pub fn from_tensor(error: dlpack::Error) -> PyErr {
    match error {
        dlpack::Error::Storage(error) => from_storage(error),
        dlpack::Error::InvalidLayout { .. } | dlpack::Error::OutOfBounds { .. } => {
            PyValueError::new_err(error.to_string())
        }
        _ => PyBufferError::new_err(error.to_string()),
    }
}

pub fn parse_device(name: &str) -> Result<Device, PyErr> {
    name.parse::<Device>().map_err(|error| PyValueError::new_err(error.to_string()))
}
