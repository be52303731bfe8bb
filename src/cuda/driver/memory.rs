//! Virtual memory management, and the pinning of host memory.

use core::mem::{self, ManuallyDrop};
use core::ptr::{self, NonNull};
#[cfg(unix)]
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use cudarc::driver::sys;

use super::Context;
use super::error::{DriverError, Result};
use super::library::call;

/// How a handle goes to another process.
const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// An address on a device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

impl Address {
    /// The address that a block's pointer stands for.
    #[inline]
    pub fn of(pointer: NonNull<u8>) -> Self {
        Self(pointer.addr().get() as u64)
    }

    /// The address `bytes` further on.
    #[inline]
    #[allow(clippy::should_implement_trait, reason = "named as on pointers")]
    pub fn add(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }

    /// As a block's pointer, which the host cannot follow.
    #[inline]
    pub fn as_ptr(self) -> Option<NonNull<u8>> {
        NonNull::new(ptr::without_provenance_mut(self.0 as usize))
    }
}

/// Physical memory, which goes back to the device once it is released and mapped nowhere.
#[derive(Debug)]
#[must_use = "dropping a handle releases it"]
pub struct Handle {
    raw: sys::CUmemGenericAllocationHandle,
    size: usize,
    context: Context,
}

impl Handle {
    /// The size in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.size
    }

    /// Releases the handle, or gives it back with the reason why not.
    pub fn release(self) -> Result<(), (Self, DriverError)> {
        let this = ManuallyDrop::new(self);
        // SAFETY: the handle is used again only if this fails.
        unsafe { this.give_up() }.map_err(|error| (ManuallyDrop::into_inner(this), error))
    }

    /// A descriptor from which another process can [`import`](Context::import) the memory.
    #[cfg(unix)]
    pub fn export(&self) -> Result<OwnedFd> {
        let mut descriptor: RawFd = -1;
        let place = (&raw mut descriptor).cast();
        // SAFETY: the handle is alive, and the driver writes a new descriptor to `place`.
        unsafe {
            self.context
                .run(|| call!(cuMemExportToShareableHandle(place, self.raw, DESCRIPTOR, 0)))?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    unsafe fn give_up(&self) -> Result<()> {
        // SAFETY: the caller does not use a released handle.
        self.context.run(|| unsafe { call!(cuMemRelease(self.raw)) })
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again.
        let _ = unsafe { self.give_up() };
    }
}

/// The device with this ordinal. Written as the two words that it is in every version of CUDA,
/// because the second field's name differs among them.
pub(super) fn location(ordinal: u16) -> sys::CUmemLocation {
    let words = [sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32, ordinal.into()];
    // SAFETY: a location is a type, which this is, and then an integer.
    unsafe { mem::transmute::<[u32; 2], sys::CUmemLocation>(words) }
}

/// Leave for the device with this ordinal to read and write.
pub(super) fn read_write(ordinal: u16) -> sys::CUmemAccessDesc {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    sys::CUmemAccessDesc { location: location(ordinal), flags }
}

impl Context {
    /// Memory that other processes and network cards can use, where the device allows. NCCL and other
    /// libraries expect both of a framework's tensors.
    fn properties(self) -> Result<sys::CUmemAllocationProp> {
        use sys::CUdevice_attribute::{
            CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED as RDMA,
            CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED as DESCRIPTORS,
        };
        // SAFETY: zero is valid in every field, and is the default of those that later versions add.
        let mut properties: sys::CUmemAllocationProp = unsafe { mem::zeroed() };
        properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location(self.ordinal());
        properties.allocFlags.gpuDirectRDMACapable = self.has(RDMA)?.into();
        if self.has(DESCRIPTORS)? {
            properties.requestedHandleTypes = DESCRIPTOR;
        }
        Ok(properties)
    }

    /// What the sizes and addresses of mappings are multiples of.
    pub fn granularity(self) -> Result<usize> {
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let (mut bytes, properties) = (0, self.properties()?);
        // SAFETY: `bytes` is writable.
        self.run(|| unsafe {
            call!(cuMemGetAllocationGranularity(&mut bytes, &properties, least))
        })?;
        Ok(bytes)
    }

    /// Takes `size` bytes of physical memory.
    pub fn create(self, size: usize) -> Result<Handle> {
        let (mut raw, properties) = (0, self.properties()?);
        // SAFETY: `raw` is writable.
        self.run(|| unsafe { call!(cuMemCreate(&mut raw, size, &properties, 0)) })?;
        Ok(Handle { raw, size, context: self })
    }

    /// Memory of `size` bytes that some process has [`export`](Handle::export)ed.
    #[cfg(unix)]
    pub fn import(self, descriptor: BorrowedFd<'_>, size: usize) -> Result<Handle> {
        let (mut raw, number) = (0, ptr::without_provenance_mut(descriptor.as_raw_fd() as usize));
        // SAFETY: `raw` is writable, and the driver takes a descriptor's number in place of a pointer.
        self.run(|| unsafe {
            call!(cuMemImportFromShareableHandle(&mut raw, number, DESCRIPTOR))
        })?;
        Ok(Handle { raw, size, context: self })
    }

    /// Takes `size` bytes of addresses, with no memory behind them.
    pub fn reserve(self, size: usize, align: usize) -> Result<Address> {
        let mut start = 0;
        // SAFETY: `start` is writable.
        self.run(|| unsafe { call!(cuMemAddressReserve(&mut start, size, align, 0, 0)) })?;
        Ok(Address(start))
    }

    /// Gives addresses back.
    ///
    /// # Safety
    ///
    /// The range is a whole reservation of the caller's, with nothing mapped in it.
    pub unsafe fn unreserve(self, start: Address, size: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        self.run(|| unsafe { call!(cuMemAddressFree(start.0, size)) })
    }

    /// Maps all of `handle` at `start`. No device can use it before [`set_access`](Self::set_access).
    ///
    /// # Safety
    ///
    /// The addresses are reserved by the caller.
    pub unsafe fn map(self, start: Address, handle: &Handle) -> Result<()> {
        // SAFETY: the caller's contract.
        self.run(|| unsafe { call!(cuMemMap(start.0, handle.size, 0, handle.raw, 0)) })
    }

    /// Unmaps whole mappings, without waiting for any stream.
    ///
    /// # Safety
    ///
    /// The mappings are the caller's, and all work that uses these addresses has completed.
    pub unsafe fn unmap(self, start: Address, size: usize) -> Result<()> {
        // SAFETY: the caller's contract.
        self.run(|| unsafe { call!(cuMemUnmap(start.0, size)) })
    }

    /// Lets the devices with these ordinals read and write whole, adjacent mappings.
    ///
    /// # Safety
    ///
    /// The mappings are the caller's.
    pub unsafe fn set_access(self, start: Address, size: usize, devices: &[u16]) -> Result<()> {
        let grants: Vec<_> = devices.iter().copied().map(read_write).collect();
        // SAFETY: the caller's contract.
        self.run(|| unsafe { call!(cuMemSetAccess(start.0, size, grants.as_ptr(), grants.len())) })
    }

    /// Pins host memory, for every device.
    ///
    /// # Safety
    ///
    /// The memory stays allocated until it is [`unregister`](Self::unregister)ed.
    pub unsafe fn register(self, start: NonNull<u8>, len: usize) -> Result<()> {
        let (start, flags) = (start.as_ptr().cast(), sys::CU_MEMHOSTREGISTER_PORTABLE);
        // SAFETY: the caller's contract.
        self.run_relaxed(|| unsafe { call!(cuMemHostRegister_v2(start, len, flags)) })
    }

    /// Unpins host memory. This waits for the whole device.
    ///
    /// # Safety
    ///
    /// The caller registered memory from `start`, and no copy of it is pending.
    pub unsafe fn unregister(self, start: NonNull<u8>) -> Result<()> {
        // SAFETY: the caller's contract.
        self.run_relaxed(|| unsafe { call!(cuMemHostUnregister(start.as_ptr().cast())) })
    }
}
