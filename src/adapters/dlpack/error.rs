//! Why a tensor was refused.

use core::fmt;

use dlpark::ffi::DLDevice;

use crate::storage;

/// Why a tensor could not be made, exported or imported.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// No tensor can have this shape with these strides and elements.
    InvalidLayout {
        /// The shape that was given.
        shape: Vec<i64>,
        /// What is wrong.
        why: &'static str,
    },
    /// Some elements lie outside the storage.
    OutOfBounds {
        /// The first byte that the tensor reaches.
        start: i128,
        /// The byte after its last.
        end: i128,
        /// The storage's length.
        len: usize,
    },
    /// The tensor is neither on the host nor on a CUDA device.
    UnsupportedDevice(DLDevice),
    /// The producer's description cannot be right.
    Malformed(Box<dyn std::error::Error + Send + Sync>),
    /// The storage refused.
    Storage(storage::Error),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::InvalidLayout { shape, why } => {
                write!(f, "cannot lay out a tensor of shape {shape:?}: {why}")
            }
            Self::OutOfBounds { start, end, len } => {
                write!(f, "the tensor reaches bytes {start}..{end} of a storage of {len}")
            }
            Self::UnsupportedDevice(DLDevice { device_type, device_id }) => write!(
                f,
                "DLPack device {device_id} of type {} is not supported: move the tensor to the \
                 host or to CUDA",
                device_type.0
            ),
            Self::Malformed(error) => write!(f, "the DLPack tensor is malformed: {error}"),
            Self::Storage(error) => error.fmt(f),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Malformed(error) => error.source(),
            Self::Storage(error) => error.source(),
            _ => None,
        }
    }
}

impl From<storage::Error> for Error {
    fn from(error: storage::Error) -> Self {
        Self::Storage(error)
    }
}
