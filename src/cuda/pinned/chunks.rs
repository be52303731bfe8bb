//! Registered mappings, and the blocks that are cut from them.

use core::alloc::Layout;
use core::mem::ManuallyDrop;
use core::ops::Range;
use core::ptr::NonNull;

use memmap2::MmapMut;

use super::gaps::Gaps;
use super::mapping::{self, Inherited};
use crate::Device;
use crate::cuda::driver::Context;
use crate::storage::{Error, OutOfMemory};

/// Blocks start and end at multiples of this, so that no two share a pair of cache lines.
const UNIT: usize = 128;

/// A huge page, which registers twice as fast as small ones. Chunks are multiples of it.
const GRANULE: usize = 2 << 20;

/// The pool grows by what it holds in chunks of up to this size, and by no more than this: about a millisecond
/// of registering.
const MAX_GROWTH: usize = 64 << 20;

/// A larger chunk was made for one block. It serves no block of under this share of it, which would keep
/// all of it pinned.
const LEAST_SHARE: usize = 8;

/// One registration. A copy cannot span two, so no block does.
///
/// It is a mapping of its own because the heap moves and purges its pages, and the device would go
/// on using the old ones. Dropping a chunk leaks it.
struct Chunk {
    mapping: ManuallyDrop<MmapMut>,
    start: NonNull<u8>,
    /// In addresses, so that alignments hold.
    room: Gaps,
}

// SAFETY: `start` points into `mapping`, which any thread may own.
unsafe impl Send for Chunk {}

impl Chunk {
    fn len(&self) -> usize {
        self.mapping.len()
    }

    fn is_idle(&self) -> bool {
        self.room.longest() == self.len()
    }

    fn holds(&self, address: usize) -> bool {
        address.wrapping_sub(self.start.addr().get()) < self.len()
    }

    fn take(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        let address = self.room.take(rounded(layout.size()), layout.align().max(UNIT))?;
        Some(self.start.with_addr(address.try_into().ok()?))
    }
}

fn rounded(size: usize) -> usize {
    size.max(1).next_multiple_of(UNIT)
}

/// The addresses that the block of `size` bytes at `start` takes up.
pub fn extent(start: NonNull<u8>, size: usize) -> Range<usize> {
    start.addr().get()..start.addr().get() + rounded(size)
}

pub struct Chunks {
    inherited: Inherited,
    /// Smallest first, which leaves the large ones whole.
    chunks: Vec<Chunk>,
}

impl Chunks {
    pub fn new(inherited: Inherited) -> Self {
        Self { inherited, chunks: Vec::new() }
    }

    pub fn reserved(&self) -> usize {
        self.chunks.iter().map(Chunk::len).sum()
    }

    pub fn count(&self) -> usize {
        self.chunks.len()
    }

    /// Takes the block from a chunk that suits its size.
    pub fn take(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        let largest = MAX_GROWTH.max(layout.size().saturating_mul(LEAST_SHARE));
        let mut suitable = self.chunks.iter_mut().take_while(|chunk| chunk.len() <= largest);
        suitable.find_map(|chunk| chunk.take(layout))
    }

    pub fn take_anywhere(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        self.chunks.iter_mut().find_map(|chunk| chunk.take(layout))
    }

    pub fn give_back(&mut self, extent: Range<usize>) {
        let chunk = self.chunks.iter_mut().find(|chunk| chunk.holds(extent.start));
        chunk.expect("a block keeps its chunk").room.give_back(extent);
    }

    /// Takes the block from a new chunk, if all the chunks together stay within `limit`.
    pub fn grow(
        &mut self,
        context: Context,
        layout: Layout,
        limit: usize,
    ) -> Result<NonNull<u8>, Error> {
        // A mapping is aligned at least to the smallest page.
        let slack = layout.align().saturating_sub(4096);
        let least = (rounded(layout.size()).checked_add(slack))
            .and_then(|len| len.checked_next_multiple_of(GRANULE));
        let room = limit.saturating_sub(self.reserved()) / GRANULE * GRANULE;
        let full = || OutOfMemory::new(Device::Host, layout.size());
        let least = least.filter(|&least| least <= room).ok_or_else(full)?;
        // Unpinning waits for the device, so an outgrown chunk stays. A buffer that keeps growing would
        // leave one at each size, if its chunks did not double.
        let is_outgrown =
            |chunk: &Chunk| chunk.is_idle() && (least / 2..least).contains(&chunk.len());
        let doubled =
            least.checked_next_power_of_two().filter(|_| self.chunks.iter().any(is_outgrown));
        let common: usize =
            self.chunks.iter().map(Chunk::len).filter(|&len| len <= MAX_GROWTH).sum();
        let ample = common.min(MAX_GROWTH).max(doubled.unwrap_or(0)).clamp(least, room);
        let pin = |len| pin(context, len, self.inherited, layout.size());
        let mut chunk = match pin(ample) {
            Err(Error::OutOfMemory(_)) if ample > least => pin(least),
            chunk => chunk,
        }?;
        let start = chunk.take(layout);
        self.chunks.insert(self.chunks.partition_point(|it| it.len() <= chunk.len()), chunk);
        Ok(start.ok_or_else(full)?)
    }

    /// Gives back the chunks that hold no block, and says how many bytes. Each waits for the device.
    pub fn trim(&mut self, context: Context) -> usize {
        let before = self.reserved();
        self.chunks.retain_mut(|chunk| {
            // SAFETY: `pin` registered the chunk. With no block left, no copy of it is pending.
            let unpinned = chunk.is_idle() && unsafe { context.unregister(chunk.start) }.is_ok();
            if unpinned {
                // SAFETY: the chunk is removed, and the device has let go of its pages.
                unsafe { ManuallyDrop::drop(&mut chunk.mapping) };
            }
            !unpinned
        });
        before - self.reserved()
    }
}

fn pin(
    context: Context,
    len: usize,
    inherited: Inherited,
    requested: usize,
) -> Result<Chunk, Error> {
    let mut mapping =
        mapping::map(len, inherited).map_err(|_| OutOfMemory::new(Device::Host, requested))?;
    let start = NonNull::from(&mut mapping[..]).cast();
    // SAFETY: from here on the mapping goes only after it is unregistered.
    unsafe { context.register(start, len) }
        .map_err(|error| error.into_storage(Device::Host, requested))?;
    let mut room = Gaps::default();
    room.give_back(start.addr().get()..start.addr().get() + len);
    Ok(Chunk { mapping: ManuallyDrop::new(mapping), start, room })
}
