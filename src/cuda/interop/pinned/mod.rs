//! Host memory that a device copies to and from while the host goes on.

mod buffer;
mod chunks;
mod fences;

use core::alloc::Layout;
use core::ops::Range;
use core::ptr::NonNull;
// Not `crate::sync`: these are counts, and order nothing.
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use core::{fmt, mem};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use buffer::PinnedBuffer;
use chunks::Chunks;
use fences::{Fences, Patience};

use super::{DriverError, locked, unless_forked};
use crate::cuda::driver::{Context, is_forked};
use crate::cuda::pool::driver_stream;
use crate::storage::{Allocator, Block, Error, Stream, Usage, lock, out_of_memory};

/// An [`Allocator`] of page-locked host memory, which every device can reach.
///
/// The CPU is not ordered with any stream, so a freed block is reused only once the work that might
/// use it is complete: that of the stream it was made on, of each stream given to
/// [`record_use`](crate::Storage::record_use), and every launch of a graph captured on those.
/// [`PinnedBuffer`] tracks cudarc's copies by itself.
///
/// ```no_run
/// use tensalloc::Storage;
/// use tensalloc::cuda::PinnedPool;
///
/// let pinned = PinnedPool::new(0)?;
/// let mut batch = Storage::builder().allocator(pinned).zeroed(64 << 20)?;
/// batch.as_mut_slice::<f32>()?.fill(1.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Allocating takes the pool's lock, and waits for the device only when memory has run out. Freeing
/// never waits, and calls the driver only for a raw stream other than the default. Giving memory
/// back, in [`trim`](Allocator::trim) or at the pool's end, waits for the whole device.
pub struct PinnedPool {
    context: Context,
    /// Held across driver calls, so never by a free, which may be in a host callback.
    stock: Mutex<Stock>,
    /// Freed since the last allocation.
    freed: lock::Mutex<Vec<Freed>>,
    live: AtomicUsize,
    reserved: AtomicUsize,
    limit: AtomicUsize,
}

#[derive(Default)]
struct Stock {
    chunks: Chunks,
    /// Freed, with work that was not complete when last asked.
    pending: Vec<Freed>,
}

struct Freed {
    extent: Range<usize>,
    fences: Fences,
}

impl PinnedPool {
    /// An empty pool. Raw streams that it is given, and the default stream, are those of `cuda:ordinal`.
    pub fn new(ordinal: u16) -> Result<Arc<Self>, DriverError> {
        let pool = Arc::new(Self {
            context: Context::open(ordinal)?,
            stock: Mutex::default(),
            freed: lock::Mutex::new(Vec::new()),
            live: AtomicUsize::new(0),
            reserved: AtomicUsize::new(0),
            limit: AtomicUsize::new(usize::MAX),
        });
        out_of_memory::watch(Arc::<Self>::downgrade(&pool));
        Ok(pool)
    }

    /// Fails a request rather than pin more than `bytes` in all. Memory is pinned in units of 2 MiB.
    pub fn set_limit(&self, bytes: Option<usize>) {
        self.limit.store(bytes.unwrap_or(usize::MAX), Relaxed);
    }

    /// # Safety
    ///
    /// A pinned pool made `block`.
    unsafe fn fences(block: &Block) -> MutexGuard<'_, Fences> {
        // SAFETY: `allocate` put the box there, and it lives as long as the block.
        locked(unsafe { &*block.context().cast::<Mutex<Fences>>() })
    }

    /// Makes reusable those of `blocks` whose work is over, and leaves the others pending.
    fn sift(&self, stock: &mut Stock, blocks: Vec<Freed>, patience: Patience) {
        for mut block in blocks {
            if block.fences.are_over(self.context, patience) {
                stock.chunks.give_back(block.extent);
            } else {
                stock.pending.push(block);
            }
        }
    }

    fn sift_pending(&self, stock: &mut Stock, patience: Patience) {
        let pending = mem::take(&mut stock.pending);
        self.sift(stock, pending, patience);
    }

    /// Tries each source, from the cheapest to the dearest.
    fn find(&self, stock: &mut Stock, layout: Layout) -> Result<NonNull<u8>, Error> {
        self.sift(stock, self.freed.with(mem::take), Patience::Ask);
        if let Some(start) = stock.chunks.take(layout) {
            return Ok(start);
        }
        self.sift_pending(stock, Patience::Ask);
        if let Some(start) = stock.chunks.take(layout) {
            return Ok(start);
        }
        let limit = self.limit.load(Relaxed);
        match stock.chunks.grow(self.context, layout, limit) {
            Err(Error::OutOfMemory(_)) => {}
            grown => return grown,
        }
        self.sift_pending(stock, Patience::Wait);
        if let Some(start) = stock.chunks.take(layout) {
            return Ok(start);
        }
        stock.chunks.trim(self.context);
        stock.chunks.grow(self.context, layout, limit)
    }

    fn with_stock<T>(&self, change: impl FnOnce(&mut Stock) -> T) -> T {
        let mut stock = locked(&self.stock);
        let result = change(&mut stock);
        self.reserved.store(stock.chunks.reserved(), Relaxed);
        result
    }
}

// SAFETY: blocks are disjoint parts of mappings that stay while any of them does, and a part is
// handed out again only after its fences.
unsafe impl Allocator for PinnedPool {
    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        unless_forked()?;
        let fences = Fences::new(self.context, stream)?;
        let start = self.with_stock(|stock| self.find(stock, layout))?;
        self.live.fetch_add(layout.size(), Relaxed);
        let fences = Box::into_raw(Box::new(Mutex::new(fences)));
        Ok(Block::new(start, layout).with_context(fences.cast()))
    }

    unsafe fn deallocate(&self, block: Block, _: &Stream) {
        self.live.fetch_sub(block.size(), Relaxed);
        if is_forked() {
            return;
        }
        // SAFETY: the box that `allocate` made, whose block is not used again.
        let fences = unsafe { Box::from_raw(block.context().cast::<Mutex<Fences>>()) };
        let mut fences = fences.into_inner().unwrap_or_else(PoisonError::into_inner);
        fences.close(self.context);
        let freed = Freed { extent: chunks::extent(block.start(), block.size()), fences };
        self.freed.with(|list| list.push(freed));
    }

    unsafe fn record_use(&self, block: &Block, stream: &Stream) -> Result<(), Error> {
        unless_forked()?;
        // SAFETY: the caller's contract.
        unsafe { Self::fences(block) }.add_use(self.context, stream)
    }

    fn synchronize(&self, stream: &Stream) -> Result<(), Error> {
        Ok(driver_stream(self.context, stream)?.synchronize()?)
    }

    fn is_capturing(&self, stream: &Stream) -> bool {
        crate::cuda::pool::is_capturing(stream)
    }

    fn trim(&self) -> usize {
        if is_forked() {
            return 0;
        }
        self.with_stock(|stock| {
            stock.pending.extend(self.freed.with(mem::take));
            self.sift_pending(stock, Patience::Wait);
            stock.chunks.trim(self.context)
        })
    }

    fn usage(&self) -> Usage {
        let live = self.live.load(Relaxed);
        Usage::new(live, self.reserved.load(Relaxed).saturating_sub(live))
    }
}

impl Drop for PinnedPool {
    /// A chunk that a graph still uses, or that the driver will not release, leaks.
    fn drop(&mut self) {
        self.trim();
    }
}

impl fmt::Debug for PinnedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Usage { live, cached, .. } = self.usage();
        f.debug_struct("PinnedPool").field("live", &live).field("cached", &cached).finish()
    }
}
