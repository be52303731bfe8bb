//! The pool as the source of storages' blocks.

use core::alloc::Layout;
use core::ptr::{self, NonNull};

use super::Pool;
use super::capture::keep_uncaptured;
use super::resolve::{driver_stream, is_capturing};
use super::tickets::PieceId;
use super::tuning::UNIT;
use super::uses::Ordering;
use crate::Device;
use crate::cuda::driver::{Address, is_forked};
use crate::storage::{Allocator, Block, Error, Stream, Usage, allocator, block};

fn piece_of(block: &Block) -> Option<PieceId> {
    PieceId::new(block.context().addr() as u32)
}

// SAFETY: a piece is taken by one block at a time, and goes to another only in stream order. Every
// piece is aligned to `UNIT`, and padded for an alignment beyond that.
unsafe impl Allocator for Pool {
    fn device(&self) -> Device {
        self.0.context.device()
    }

    #[inline]
    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        if layout.size() == 0 {
            return Ok(Block::empty(layout));
        }
        // A layout's size and alignment cannot overflow together.
        let size = layout.size().next_multiple_of(UNIT) + layout.align().saturating_sub(UNIT);
        let shared = &*self.0;
        let queue = shared.queue(stream).filter(|_| !is_forked() && !shared.regions.is_paused());
        let id = match queue.and_then(|queue| queue.cache.pop(&shared.tickets, size)) {
            Some(id) => id,
            None => shared.allocate(size, layout.size(), stream)?,
        };
        let slack = layout.align() as u64 - 1;
        let start = Address((shared.tickets.get(id).address() + slack) & !slack).as_ptr();
        let context = ptr::without_provenance_mut(PieceId::number(Some(id)) as usize);
        Ok(Block::new(start.expect("no device address is null"), layout).with_context(context))
    }

    #[inline]
    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        let (shared, Some(id)) = (&*self.0, piece_of(&block)) else {
            return;
        };
        match shared.queue(stream) {
            Some(queue) if !shared.tickets.get(id).is_tracked() => {
                queue.cache.push(&shared.tickets, id);
            }
            // A forked child leaks the block.
            _ => drop(
                shared.lock().map(|mut state| shared.free_tracked(&mut state, id, Some(stream))),
            ),
        }
    }

    unsafe fn resize(&self, block: &mut Block, size: usize, stream: &Stream) -> Result<(), Error> {
        let layout = block::layout(size, block.layout().align())?;
        if size.div_ceil(UNIT) == block.size().div_ceil(UNIT) {
            *block = Block::new(block.start(), layout).with_context(block.context());
            return Ok(());
        }
        // SAFETY: the caller's contract.
        unsafe { allocator::resize_by_copy(self, block, size, stream) }
    }

    unsafe fn fill(
        &self,
        to: NonNull<u8>,
        len: usize,
        byte: u8,
        stream: &Stream,
    ) -> Result<(), Error> {
        if len > 0 {
            let target = driver_stream(self.0.context, stream)?;
            let _gate = self.0.keep_for_capture(stream, target, &[to])?;
            // SAFETY: the caller's contract.
            unsafe { target.fill(Address::of(to), len, byte) }?;
        }
        Ok(())
    }

    unsafe fn copy(
        &self,
        from: (Device, NonNull<u8>),
        to: (Device, NonNull<u8>),
        len: usize,
        stream: &Stream,
    ) -> Result<(), Error> {
        if [from.0, to.0].iter().any(|end| !matches!(end, Device::Host | Device::Cuda(_))) {
            return Err(Error::Unsupported("copying between a GPU and this device"));
        }
        if len == 0 {
            return Ok(());
        }
        let has_host_end = from.0 == Device::Host || to.0 == Device::Host;
        let target = driver_stream(self.0.context, stream)?;
        // A captured copy would not have run when the caller's wait for it returns.
        let _gate = match has_host_end {
            true => keep_uncaptured(stream, target)?,
            false => self.0.keep_for_capture(stream, target, &[from.1, to.1])?,
        };
        // SAFETY: the caller's contract.
        Ok(unsafe { target.copy(from, to, len) }?)
    }

    #[inline]
    unsafe fn record_use(&self, block: &Block, stream: &Stream) -> Result<(), Error> {
        piece_of(block).map_or(Ok(()), |id| self.0.use_block(id, stream, Ordering::Ours))
    }

    #[inline]
    unsafe fn record_read(&self, block: &Block, stream: &Stream) -> Result<(), Error> {
        piece_of(block).map_or(Ok(()), |id| self.0.use_block(id, stream, Ordering::OursToRead))
    }

    fn synchronize(&self, stream: &Stream) -> Result<(), Error> {
        Ok(driver_stream(self.0.context, stream)?.finish()?)
    }

    fn is_capturing(&self, stream: &Stream) -> bool {
        is_capturing(self.0.context, stream)
    }

    fn trim(&self) -> usize {
        Pool::trim(self)
    }

    fn usage(&self) -> Usage {
        self.0.usage()
    }
}
