//! Pinned memory for a framework, which orders its own streams.

use core::alloc::Layout;
use core::ffi::c_void;
use core::mem::ManuallyDrop;

use super::allocator::Pinned;
use super::pool::PinnedPool;
use crate::cuda::driver::{Context, StreamRef, unless_forked};
use crate::cuda::order::no_stream;
use crate::storage::{Allocator, Block, Error};

/// Bytes in a [`PinnedPool`] that are not initialised. No stream is ever made to wait for them.
#[derive(Debug)]
pub struct PinnedBlock {
    pool: PinnedPool,
    block: ManuallyDrop<Block>,
}

impl PinnedBlock {
    /// A block that no earlier work uses.
    pub fn new(pool: &PinnedPool, layout: Layout) -> Result<Self, Error> {
        let block = ManuallyDrop::new(pool.shared().allocate(layout, &no_stream())?);
        Ok(Self { pool: pool.clone(), block })
    }

    /// Its first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.block.start().as_ptr()
    }

    /// Keeps the block from reuse until the work that `stream` has at the drop is complete, or, if
    /// `stream` is capturing, until the graph is gone.
    ///
    /// # Safety
    ///
    /// `stream` is null or a stream of the GPU `device`, and outlives the block.
    pub unsafe fn record_stream(&self, stream: *mut c_void, device: u16) -> Result<(), Error> {
        unless_forked()?;
        let context = Context::open(device)?;
        // SAFETY: the caller's contract; and a pinned pool made the block.
        unsafe { Pinned::uses(&self.block).add_unordered(StreamRef::new(context, stream)) }
    }
}

impl Drop for PinnedBlock {
    fn drop(&mut self) {
        // SAFETY: the pool made the block, which is not used again.
        unsafe { self.pool.shared().deallocate(ManuallyDrop::take(&mut self.block), &no_stream()) }
    }
}
