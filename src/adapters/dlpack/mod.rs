//! Tensors to and from PyTorch, NumPy, JAX and anything else that speaks DLPack.
//!
//! The C types and their owning handle, [`dlpark::Managed`], are the `dlpark` crate's. Its
//! `from_raw` and `into_raw` cross to C.
//!
//! A tensor may be in host, pinned or CUDA memory, and of any type but padded sub-byte ones.
//!
//! ```
//! use tensalloc::Storage;
//! use tensalloc::adapters::dlpack::{Tensor, dlpark::ffi::DLDataType};
//!
//! let storage = Storage::from_slice(&[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! let tensor = Tensor::new(storage, DLDataType::of::<f32>(), &[2, 3])?;
//! let managed = tensor.export();
//!
//! // SAFETY: the tensor was just made, from initialised memory.
//! let imported = unsafe { Tensor::import(managed) }?;
//! assert_eq!(imported.strides(), [3, 1]);
//! assert_eq!(imported.storage().as_ptr(), tensor.storage().as_ptr());
//! # Ok::<(), tensalloc::adapters::dlpack::Error>(())
//! ```

mod error;
mod export;
mod import;
mod layout;

pub use dlpark;
use dlpark::ffi::DLDataType;

pub use error::Error;
use layout::Layout;

use crate::Storage;

/// A storage, with the element type, shape and strides that DLPack needs. Every element is known
/// to lie within the storage.
#[derive(Clone, Debug)]
pub struct Tensor {
    storage: Storage,
    layout: Layout,
    offset: usize,
}

impl Tensor {
    /// A row-major tensor at the start of `storage`.
    pub fn new(storage: Storage, dtype: DLDataType, shape: &[i64]) -> Result<Self, Error> {
        Self::place(storage, Layout::new(dtype, shape, None)?, 0)
    }

    /// A tensor whose first element is `offset` bytes into `storage`. The strides count elements,
    /// and may be zero or negative.
    pub fn strided(
        storage: Storage,
        dtype: DLDataType,
        shape: &[i64],
        strides: &[i64],
        offset: usize,
    ) -> Result<Self, Error> {
        Self::place(storage, Layout::new(dtype, shape, Some(strides))?, offset)
    }

    fn place(storage: Storage, layout: Layout, offset: usize) -> Result<Self, Error> {
        let start = offset as i128 - layout.before as i128;
        let (end, len) = (offset as i128 + layout.after as i128, storage.len());
        if start < 0 || end > len as i128 {
            return Err(Error::OutOfBounds { start, end, len });
        }
        Ok(Self { storage, layout, offset })
    }

    /// The memory.
    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// The memory, without the rest.
    pub fn into_storage(self) -> Storage {
        self.storage
    }

    /// The type of an element.
    pub fn dtype(&self) -> DLDataType {
        self.layout.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[i64] {
        &self.layout.shape
    }

    /// The step along each axis, in elements.
    pub fn strides(&self) -> &[i64] {
        &self.layout.strides
    }

    /// How many bytes into the storage the element at index zero is.
    pub fn offset(&self) -> usize {
        self.offset
    }
}
