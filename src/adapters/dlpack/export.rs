//! Lending a tensor to a consumer.

use core::ptr;

use dlpark::ffi::{DLDevice, DLTensor};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase, versioned};

use super::{Error, Layout, Tensor};
use crate::Device;
use crate::storage::Export;

/// All that the consumer's pointers lead to, freed by its one call of the deleter.
struct Context {
    layout: Layout,
    _pin: Export,
}

impl Tensor {
    /// Lends the tensor for reading. Only the versioned ABI can say so.
    ///
    /// Safe code here goes on reading it meanwhile, so give it only to a consumer that honours the
    /// read-only flag. For device memory, every export leaves it to the caller to order the
    /// consumer's stream after the storage's. The deleter may run on any thread.
    #[must_use = "the loan ends when this is dropped"]
    pub fn export(&self) -> versioned::Dlpack {
        self.lend(self.storage.export())
    }

    /// Lends the tensor for writing, in either ABI. Until the consumer is done, the storage refuses
    /// safe slices. It needs what [`Storage::export_mut`](crate::Storage::export_mut) needs.
    pub fn export_mut<M: ManagedTensorBase>(&mut self) -> Result<Managed<M>, Error> {
        let pin = self.storage.export_mut()?;
        Ok(self.lend(pin))
    }

    /// [`export_mut`](Self::export_mut) for a storage that has other references.
    ///
    /// # Safety
    ///
    /// As for [`Storage::export_mut_unchecked`](crate::Storage::export_mut_unchecked).
    pub unsafe fn export_mut_unchecked<M: ManagedTensorBase>(&self) -> Result<Managed<M>, Error> {
        // SAFETY: the caller's contract.
        Ok(self.lend(unsafe { self.storage.export_mut_unchecked() }?))
    }

    fn lend<M: ManagedTensorBase>(&self, pin: Export) -> Managed<M> {
        let mut flags = DlpackFlags::empty();
        flags.set(DlpackFlags::READ_ONLY, !pin.is_writable());
        let context = Box::into_raw(Box::new(Context { layout: self.layout.clone(), _pin: pin }));
        // SAFETY: the box was just leaked, and only `delete` touches it after this function.
        let layout = unsafe { &mut (*context).layout };
        let tensor = DLTensor {
            // Many consumers ignore `byte_offset`, so the offset goes into the address.
            data: match layout.after {
                0 => ptr::null_mut(),
                _ => self.storage.as_ptr().wrapping_add(self.offset).cast(),
            },
            byte_offset: 0,
            device: match self.storage.device() {
                Device::Host => DLDevice::CPU,
                Device::Cuda(index) => DLDevice::cuda(index.into()),
            },
            dtype: layout.dtype,
            ndim: layout.shape.len() as i32,
            shape: layout.shape.as_mut_ptr(),
            strides: layout.strides.as_mut_ptr(),
        };
        let mut managed = M::from_parts(tensor, context.cast(), Some(delete::<M>));
        // SAFETY: the flags do not claim a copy. The tensor is whole and ours to give, and its
        // shape and strides stay as they are until `delete`.
        unsafe {
            managed.set_flags_unchecked(flags);
            Managed::from_raw(Box::into_raw(Box::new(managed)))
        }
        .expect("it is not null, and has dlpark's own version")
    }
}

/// # Safety
///
/// `managed` is null, or came from [`Tensor::lend`] and is not used again.
unsafe extern "C" fn delete<M: ManagedTensorBase>(managed: *mut M) {
    if !managed.is_null() {
        // SAFETY: the two boxes that `lend` leaked. Their contents are `Send`.
        drop(unsafe { Box::from_raw(Box::from_raw(managed).manager_ctx().cast::<Context>()) });
    }
}
