//! Storages as `ndarray` views, and owned arrays as storages.
//!
//! ```
//! use tensalloc::Storage;
//!
//! let mut storage = Storage::zeroed(6 * size_of::<f32>())?;
//! storage.as_array_mut::<f32, _>((2, 3))?.row_mut(1).fill(2.0);
//! assert_eq!(storage.as_array::<f32, _>((3, 2))?.sum(), 6.0);
//! # Ok::<(), tensalloc::adapters::ndarray::Error>(())
//! ```

use core::fmt;

use bytemuck::Pod;
use ndarray::{Array, ArrayView, ArrayViewMut, Dimension, ShapeBuilder, ShapeError, StrideShape};

use crate::storage::{self, Storage};

impl Storage {
    /// The elements as an array of `shape`, which may have an order or strides, and need not reach
    /// the last element. Allowed whenever [`as_slice`](Self::as_slice) is.
    pub fn as_array<T: Pod, D: Dimension>(
        &self,
        shape: impl Into<StrideShape<D>>,
    ) -> Result<ArrayView<'_, T, D>, Error> {
        let (shape, elements) = (shape.into(), self.as_slice()?);
        let error = Error::shape(&shape, elements.len());
        ArrayView::from_shape(shape, elements).map_err(error)
    }

    /// [`as_array`](Self::as_array) for writing. Allowed whenever
    /// [`as_mut_slice`](Self::as_mut_slice) is, for strides that reach no element twice.
    pub fn as_array_mut<T: Pod, D: Dimension>(
        &mut self,
        shape: impl Into<StrideShape<D>>,
    ) -> Result<ArrayViewMut<'_, T, D>, Error> {
        let (shape, elements) = (shape.into(), self.as_mut_slice()?);
        let error = Error::shape(&shape, elements.len());
        ArrayViewMut::from_shape(shape, elements).map_err(error)
    }

    /// A writable storage that owns the buffer of `array`, and the shape under which
    /// [`as_array`](Self::as_array) gives the same array back, however it was sliced or turned.
    pub fn from_array<T: Pod + Send, D: Dimension>(
        array: Array<T, D>,
    ) -> Result<(Self, StrideShape<D>), Error> {
        let dim = array.raw_dim();
        let mut strides = dim.clone();
        // A view's elements start at its lowest address, which on a reversed axis is the far end.
        let mut below_first = 0;
        for (axis, (&len, &stride)) in array.shape().iter().zip(array.strides()).enumerate() {
            strides[axis] = stride.cast_unsigned();
            below_first += len.saturating_sub(1) * stride.min(0).unsigned_abs();
        }
        let (buffer, first) = array.into_raw_vec_and_offset();
        let whole = Self::from_owner_mut(buffer)?;
        Ok(match first {
            Some(first) => {
                (whole.view((first - below_first) * size_of::<T>()..)?, dim.strides(strides))
            }
            None => (whole.view(..0)?, dim.into()),
        })
    }
}

/// Why a storage cannot be seen as an array.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The storage does not give such elements.
    Storage(storage::Error),
    /// The shape or its strides do not suit the elements.
    Shape {
        /// How many elements the shape has; `None` if counting them overflows.
        asked: Option<usize>,
        /// How many the storage has.
        available: usize,
        /// What `ndarray` objects to.
        reason: ShapeError,
    },
}

impl Error {
    fn shape<D: Dimension>(
        shape: &StrideShape<D>,
        available: usize,
    ) -> impl FnOnce(ShapeError) -> Self + use<D> {
        let asked = shape.raw_dim().size_checked();
        move |reason| Self::Shape { asked, available, reason }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Storage(error) => error.fmt(f),
            Self::Shape { asked: None, reason, .. } => reason.fmt(f),
            Self::Shape { asked: Some(asked), available, reason } => {
                write!(f, "cannot lay {asked} elements over a storage of {available}: {reason}")
            }
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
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
