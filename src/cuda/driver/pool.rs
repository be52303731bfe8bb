//! The driver's own stream-ordered pools.

use core::ffi::c_void;
use core::{mem, ptr};

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};

use super::error::Result;
use super::library::call;
use super::memory::{location, read_write};
use super::{Address, Context, StreamRef};

/// A pool of the driver's that keeps its memory until it is trimmed.
#[derive(Debug)]
pub struct DriverPool {
    raw: sys::CUmemoryPool,
    context: Context,
}

// SAFETY: the driver lets any thread use a pool.
unsafe impl Send for DriverPool {}
// SAFETY: as above.
unsafe impl Sync for DriverPool {}

impl DriverPool {
    /// An empty pool on the device of `context`.
    pub fn new(context: Context) -> Result<Self> {
        // SAFETY: zero is valid in every field, and is the default of those that later versions add.
        let mut properties: sys::CUmemPoolProps = unsafe { mem::zeroed() };
        properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location = location(context.ordinal());
        context.run_relaxed(|| {
            let mut raw = ptr::null_mut();
            // SAFETY: `raw` is writable.
            unsafe { call!(cuMemPoolCreate(&mut raw, &properties)) }?;
            let pool = Self { raw, context };
            // With the default of 0, every synchronisation would empty the pool.
            let (which, mut threshold) = (Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
            // SAFETY: this attribute is a `u64`.
            unsafe { call!(cuMemPoolSetAttribute(raw, which, (&raw mut threshold).cast())) }?;
            Ok(pool)
        })
    }

    /// The `CUmemoryPool`.
    pub fn handle(&self) -> *mut c_void {
        self.raw.cast()
    }

    /// Takes `size` bytes, for work queued on `stream` from now on. In a capture, the memory
    /// belongs to the graph and not to the pool.
    pub fn allocate(&self, size: usize, stream: StreamRef<'_>) -> Result<Address> {
        let mut start = 0;
        // SAFETY: both handles are alive, and `start` is writable.
        self.context.run_relaxed(|| unsafe {
            call!(cuMemAllocFromPoolAsync(&mut start, size, self.raw, stream.raw()))
        })?;
        Ok(Address(start))
    }

    /// Frees memory once the work queued on `stream` is done.
    ///
    /// # Safety
    ///
    /// [`allocate`](Self::allocate) returned `start`, and all its uses are ordered before this.
    pub unsafe fn free(&self, start: Address, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the caller's contract.
        self.context.run_relaxed(|| unsafe { call!(cuMemFreeAsync(start.0, stream.raw())) })
    }

    /// Gives back all but `keep` bytes, of the memory whose frees the host has seen complete.
    pub fn trim(&self, keep: usize) -> Result<()> {
        // SAFETY: the pool is alive.
        self.context.run_relaxed(|| unsafe { call!(cuMemPoolTrimTo(self.raw, keep)) })
    }

    /// The bytes that the pool holds.
    pub fn reserved(&self) -> Result<usize> {
        let (which, mut bytes) = (Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, 0u64);
        // SAFETY: this attribute is a `u64`.
        self.context.run_relaxed(|| unsafe {
            call!(cuMemPoolGetAttribute(self.raw, which, (&raw mut bytes).cast()))
        })?;
        Ok(bytes as usize)
    }

    /// Lets another device read and write all of the pool's memory, present and future.
    pub fn share_with(&self, ordinal: u16) -> Result<()> {
        let grant = read_write(ordinal);
        // SAFETY: the pool is alive, and there is one grant.
        self.context.run_relaxed(|| unsafe { call!(cuMemPoolSetAccess(self.raw, &grant, 1)) })
    }
}

impl Drop for DriverPool {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again. The driver keeps what is still allocated.
        let _ = self.context.run_relaxed(|| unsafe { call!(cuMemPoolDestroy(self.raw)) });
    }
}
