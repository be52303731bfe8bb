//! Taking a tensor over from a producer.

use core::ptr::{self, NonNull};

use dlpark::ffi::{DLDevice, DLDeviceType};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase, TensorRef};

use super::{Error, Layout, Tensor};
use crate::storage::{ALIGN, Access, DropQueue, Stream};
use crate::{Device, Storage};

impl Tensor {
    /// Takes over a tensor of either ABI. Its deleter runs once: with the last reference to the
    /// storage, on that thread, or at once if this fails.
    ///
    /// The storage spans the tensor's lowest element to its highest. The producer may go on writing
    /// it, so its slices are `unsafe`. Pinned CUDA memory counts as the host's.
    ///
    /// # Safety
    ///
    /// Until the deleter runs, that span is initialised memory of one allocation on the stated
    /// device, and is writable unless it is flagged read-only. Device memory is ready on the default
    /// stream.
    pub unsafe fn import<M: ManagedTensorBase>(managed: Managed<M>) -> Result<Self, Error> {
        // SAFETY: the caller's contract.
        unsafe { Self::import_with(managed, Stream::DEFAULT, None) }
    }

    /// [`import`](Self::import) for device memory that is ready on `stream`, or for a deleter that
    /// must wait in `queue` for the right thread, as one that takes Python's GIL should.
    ///
    /// # Safety
    ///
    /// As for `import`, with `stream` in place of the default one.
    pub unsafe fn import_with<M: ManagedTensorBase>(
        managed: Managed<M>,
        stream: Stream,
        queue: Option<&'static DropQueue>,
    ) -> Result<Self, Error> {
        let described = Description::of(&managed);
        let deleter = managed.into_deleter();
        // Before any early return, so that a refused tensor's deleter waits too.
        let owner: Box<dyn Send> = match queue {
            Some(queue) => Box::new(queue.defer(deleter)),
            None => Box::new(deleter),
        };
        let Description { layout, start, device, access } = described?;
        let builder = Storage::builder().device(device).stream(stream);
        let len = layout.before + layout.after;
        // SAFETY: the caller vouches for the span until `owner` is dropped, and `access` lets
        // others write. The owner is not `Sync`, so `Storage::owner` cannot lend it out.
        let storage = unsafe { builder.foreign(start, len, access, owner) }?;
        Ok(Self { storage, offset: layout.before, layout })
    }
}

/// What a producer says of its tensor, checked as far as it can be.
struct Description {
    layout: Layout,
    /// The lowest byte.
    start: NonNull<u8>,
    device: Device,
    access: Access,
}

impl Description {
    fn of<M: ManagedTensorBase>(managed: &Managed<M>) -> Result<Self, Error> {
        // Not `validate`, which refuses the null strides that some producers still send.
        // SAFETY: a `Managed` keeps its description, shape and strides readable and unchanged.
        let tensor = unsafe { TensorRef::from_raw(managed.tensor()) }
            .map_err(|error| Error::Malformed(error.into()))?;
        let (dtype, flags) = (tensor.dtype(), managed.flags());
        if flags.contains(DlpackFlags::IS_SUBBYTE_TYPE_PADDED) && !dtype.bits.is_multiple_of(8) {
            let why = "elements of less than a byte must be packed, not padded";
            return Err(Error::InvalidLayout { shape: tensor.shape().to_vec(), why });
        }
        let layout = Layout::new(dtype, tensor.shape(), tensor.strides())?;
        let start = lowest_byte(&tensor, &layout)
            .ok_or_else(|| Error::Malformed("its data is null, or wraps around memory".into()))?;
        let access = if flags.contains(DlpackFlags::READ_ONLY) {
            Access::SharedReadOnly
        } else {
            Access::Shared
        };
        Ok(Self { layout, start, device: device(tensor.device())?, access })
    }
}

fn lowest_byte(tensor: &TensorRef<'_>, layout: &Layout) -> Option<NonNull<u8>> {
    if layout.after == 0 {
        return NonNull::new(ptr::without_provenance_mut(ALIGN));
    }
    let data = NonNull::new(tensor.data_ptr().cast::<u8>().cast_mut())?;
    let first = data.addr().get().checked_add(tensor.byte_offset().try_into().ok()?)?;
    first.checked_add(layout.after)?;
    Some(data.with_addr(first.checked_sub(layout.before)?.try_into().ok()?))
}

fn device(device: DLDevice) -> Result<Device, Error> {
    match (device.device_type, u16::try_from(device.device_id)) {
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST, _) => Ok(Device::Host),
        (DLDeviceType::CUDA, Ok(index)) => Ok(Device::Cuda(index)),
        _ => Err(Error::UnsupportedDevice(device)),
    }
}
