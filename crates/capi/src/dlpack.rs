//! Storages to and from DLPack's versioned tensors.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::slice;
use std::sync::OnceLock;

use tensalloc::Storage;
use tensalloc::adapters::dlpack::Tensor;
use tensalloc::adapters::dlpack::dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLManagedTensorVersioned,
};
use tensalloc::adapters::dlpack::dlpark::versioned::Dlpack;
use tensalloc::storage::Stream;

use crate::boundary::{Out, guard, required, returning, status};
use crate::error::{Failure, Status};
use crate::storage::returning_storage;

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_storage_to_dlpack(
    storage: Option<&Storage>,
    code: u8,
    bits: u8,
    ndim: usize,
    shape: Option<NonNull<i64>>,
    strides: Option<NonNull<i64>>,
    offset: usize,
    out: Out<'_, DLManagedTensorVersioned>,
) -> Status {
    returning(out, || {
        let storage = required(storage, "storage")?;
        if i32::try_from(ndim).is_err() {
            return Err(Failure::invalid(format_args!("a tensor cannot have {ndim} axes")));
        }
        // SAFETY: by the header, each array that is given has `ndim` elements.
        let axes = |first: NonNull<i64>| unsafe { slice::from_raw_parts(first.as_ptr(), ndim) };
        let shape = required(shape.map(axes).or((ndim == 0).then_some(&[])), "shape")?;
        let dtype = DLDataType { code: DLDataTypeCode(code), bits, lanes: 1 };
        let tensor = match strides.map(axes) {
            Some(strides) => Tensor::strided(storage.clone(), dtype, shape, strides, offset),
            None => Tensor::new(storage.view(offset..)?, dtype, shape),
        }?;
        let managed: Dlpack = match storage.access().is_writable() {
            // SAFETY: this library makes no slices, and C orders its own accesses.
            true => unsafe { tensor.export_mut_unchecked() }?,
            false => tensor.export(),
        };
        let managed = managed.into_raw();
        // SAFETY: the tensor is new, and nobody else has it yet.
        if let Some(deleter) = unsafe { (*managed).deleter.replace(delete) } {
            DELETER.get_or_init(|| deleter);
        }
        Ok(managed)
    })
}

/// The deleter that `Tensor` gives to every tensor that it exports.
static DELETER: OnceLock<unsafe extern "C" fn(*mut DLManagedTensorVersioned)> = OnceLock::new();

/// [`DELETER`], guarded as this library's other calls are: it may drop the last reference.
unsafe extern "C" fn delete(tensor: *mut DLManagedTensorVersioned) {
    status(|| {
        let deleter = DELETER.get().expect("it is set before a tensor is handed out");
        // SAFETY: by DLPack's rules, this is the tensor's one deletion.
        unsafe { deleter(tensor) };
        Ok(())
    });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tensalloc_storage_from_dlpack(
    tensor: Option<NonNull<DLManagedTensorVersioned>>,
    stream: *mut c_void,
    out: Out<'_, Storage>,
) -> Status {
    // First, so that the tensor is deleted whatever fails.
    let imported = guard(|| {
        let tensor = required(tensor, "tensor")?.as_ptr();
        // SAFETY: by the header, the tensor is now ours, and its memory is ready on the stream.
        unsafe {
            let managed = Dlpack::from_raw(tensor).map_err(Failure::invalid)?;
            Ok(Tensor::import_with(managed, Stream::from_raw(stream), None)?.into_storage())
        }
    });
    returning_storage(out, || imported)
}
