//! Registered mappings, and the blocks that are cut from them.

use core::alloc::Layout;
use core::mem::ManuallyDrop;
use core::ops::Range;
use core::ptr::NonNull;

use memmap2::MmapMut;
use range_alloc::RangeAllocator;

use crate::Device;
use crate::cuda::driver::Context;
use crate::storage::{Error, OutOfMemory};

/// Blocks start and end at multiples of this, so that no two share a pair of cache lines.
const UNIT: usize = 128;

/// A huge page, which registers twice as fast as small ones. Chunks are multiples of it.
const GRANULE: usize = 2 << 20;

/// The pool grows by what it holds already, up to this: about a millisecond of registering.
const MAX_GROWTH: usize = 64 << 20;

/// One registration. A copy cannot span two, so no block does.
///
/// It is a mapping of its own because the heap moves and purges its pages, and the device would go
/// on using the old ones. Dropping a chunk leaks it.
struct Chunk {
    mapping: ManuallyDrop<MmapMut>,
    start: NonNull<u8>,
    /// In addresses, so that alignments hold.
    room: RangeAllocator<usize>,
}

// SAFETY: `start` points into `mapping`, which any thread may own.
unsafe impl Send for Chunk {}

impl Chunk {
    fn len(&self) -> usize {
        self.mapping.len()
    }

    fn take(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        let len = rounded(layout.size());
        let align = layout.align().max(UNIT);
        // The crate doubles both, which must not overflow.
        (len <= self.len() && align.checked_mul(2).is_some()).then_some(())?;
        let range = self.room.allocate_range_aligned(len, align).ok()?;
        Some(self.start.with_addr(range.start.try_into().ok()?))
    }
}

fn rounded(size: usize) -> usize {
    size.max(1).next_multiple_of(UNIT)
}

/// The addresses that the block of `size` bytes at `start` takes up.
pub fn extent(start: NonNull<u8>, size: usize) -> Range<usize> {
    start.addr().get()..start.addr().get() + rounded(size)
}

#[derive(Default)]
pub struct Chunks {
    /// Smallest first, which leaves the large ones whole.
    chunks: Vec<Chunk>,
}

impl Chunks {
    pub fn reserved(&self) -> usize {
        self.chunks.iter().map(Chunk::len).sum()
    }

    pub fn count(&self) -> usize {
        self.chunks.len()
    }

    pub fn take(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        self.chunks.iter_mut().find_map(|chunk| chunk.take(layout))
    }

    pub fn give_back(&mut self, extent: Range<usize>) {
        let holds = |chunk: &&mut Chunk| chunk.room.initial_range().contains(&extent.start);
        let chunk = self.chunks.iter_mut().find(holds).expect("a block keeps its chunk");
        chunk.room.free_range(extent);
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
        let is_outgrown = |chunk: &Chunk| chunk.room.is_empty() && chunk.len() >= least / 2;
        let doubled =
            least.checked_next_power_of_two().filter(|_| self.chunks.iter().any(is_outgrown));
        let ample = self.reserved().min(MAX_GROWTH).max(doubled.unwrap_or(0)).clamp(least, room);
        let mut chunk = match pin(context, ample, layout.size()) {
            Err(Error::OutOfMemory(_)) if ample > least => pin(context, least, layout.size()),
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
            let unpinned =
                chunk.room.is_empty() && unsafe { context.unregister(chunk.start) }.is_ok();
            if unpinned {
                // SAFETY: the chunk is removed, and the device has let go of its pages.
                unsafe { ManuallyDrop::drop(&mut chunk.mapping) };
            }
            !unpinned
        });
        before - self.reserved()
    }
}

fn pin(context: Context, len: usize, requested: usize) -> Result<Chunk, Error> {
    let mut mapping =
        MmapMut::map_anon(len).map_err(|_| OutOfMemory::new(Device::Host, requested))?;
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    let start = NonNull::from(&mut mapping[..]).cast();
    // SAFETY: from here on the mapping goes only after it is unregistered.
    unsafe { context.register(start, len) }
        .map_err(|error| error.into_storage(Device::Host, requested))?;
    let room = RangeAllocator::new(start.addr().get()..start.addr().get() + len);
    Ok(Chunk { mapping: ManuallyDrop::new(mapping), start, room })
}
