//! The interface between storages and whatever supplies their memory.

pub(super) mod checker;
mod compound;
mod heap;
mod probe;
mod shared;

use core::alloc::Layout;
use core::any::Any;
use core::ptr::NonNull;

#[cfg(feature = "plan")]
pub(crate) use compound::filled;
pub(crate) use compound::{NO_INNER, allocate_filled, on_its_device, resize_by_copy};
#[cfg(feature = "cuda")]
pub(crate) use probe::Probe;
pub(crate) use probe::can_order_reuse;

use super::{Block, Error, Stream};
use crate::Device;

/// A source of blocks on one device.
///
/// A host allocator writes [`allocate`](Self::allocate) and [`deallocate`](Self::deallocate), and
/// ignores the streams. A device's allocator also writes `device`, `fill`, `copy`, `record_use` and
/// `synchronize`; its operations take effect in the order of their stream.
///
/// An allocator that wraps another returns it from [`inner`](Self::inner), and every call that it leaves
/// out goes there. One that wraps a GPU's or a pinned pool and has no `inner` passes each call on
/// itself, or gets [`Error::Unsupported`] wherever a stream's use would go untracked.
/// If it makes blocks of its own, it must write `inner`, since [`Block::new`] drops the mark by which a
/// pool's block is known. Arenas and caches test `synchronize` and `is_capturing` with a stream that no
/// driver knows, so return the pool's answer as it is.
///
/// Storages never ask for size 0. They answer [`Error::OutOfMemory`] by emptying caches and trying
/// again, so an allocator need not. Safe code can pass any stream that it has, and a copy between
/// devices records a use on the other device's, if that came from [`Stream::new`]: answer a stream that
/// you cannot use with an error.
///
/// ```
/// use std::alloc::Layout;
/// use std::sync::Arc;
/// use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
/// use tensalloc::storage::{Allocator, Block, Error, Stream};
/// use tensalloc::{Storage, Tensalloc};
///
/// #[derive(Default)]
/// struct Counting(AtomicUsize);
///
/// // SAFETY: every block is `Tensalloc`'s.
/// unsafe impl Allocator for Counting {
///     fn inner(&self) -> Option<&dyn Allocator> {
///         Some(&Tensalloc)
///     }
///
///     fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
///         self.0.fetch_add(1, Relaxed);
///         Tensalloc.allocate(layout, stream)
///     }
///
///     unsafe fn deallocate(&self, block: Block, stream: &Stream) {
///         unsafe { Tensalloc.deallocate(block, stream) }
///     }
/// }
///
/// let counting = Arc::new(Counting::default());
/// Storage::builder().allocator(counting.clone()).zeroed(100)?;
/// assert_eq!(counting.0.load(Relaxed), 1);
/// # Ok::<(), Error>(())
/// ```
///
/// # Safety
///
/// - `device` always gives the same answer.
/// - A block carries exactly the layout asked for, and points to that much memory on that device,
///   so aligned. The memory is its holder's alone until it is given back, even if the allocator moves.
/// - Each method does what its documentation says. One that fails or panics leaves no work queued,
///   and the blocks that it borrowed valid.
/// - On [`Device::Host`], a method's reads and writes are over when it returns.
/// - A copy from a device to the host initialises its destination, even from bytes never written.
pub unsafe trait Allocator: Any + Send + Sync {
    /// The allocator that this one takes its blocks from, and so passes the calls that it leaves out to.
    /// If the blocks that it hands out are not the very same, it writes `record_use` itself.
    fn inner(&self) -> Option<&dyn Allocator> {
        None
    }

    /// Where the blocks are.
    fn device(&self) -> Device {
        self.inner().map_or(Device::Host, Allocator::device)
    }

    /// A block whose bytes may be uninitialised, for use on `stream`.
    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block, Error>;

    /// A block of zeros, for use on `stream`.
    fn allocate_zeroed(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        allocate_filled(self, layout, 0, stream)
    }

    /// A block that may be addresses alone until [`commit`](Self::commit). It is resized only once all
    /// of it is committed.
    #[doc(hidden)]
    fn allocate_uncommitted(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        self.allocate(layout, stream)
    }

    /// Puts memory behind the first `len` bytes of `block`, while those before may be in use.
    ///
    /// # Safety
    ///
    /// This allocator made `block`, which has at least `len` bytes.
    #[doc(hidden)]
    unsafe fn commit(&self, block: &Block, len: usize) -> Result<(), Error> {
        let _ = (block, len);
        Ok(())
    }

    /// Takes a block back, to be reused once the work queued on `stream`, and on the streams given
    /// to [`record_use`](Self::record_use), is done.
    ///
    /// # Safety
    ///
    /// This allocator made `block`, on `stream`, and nothing else will use its memory.
    unsafe fn deallocate(&self, block: Block, stream: &Stream);

    /// Gives `block` the size `size`, perhaps at another address. The bytes that both sizes cover
    /// are kept, and the rest may be uninitialised. On failure the block is as it was.
    ///
    /// # Safety
    ///
    /// This allocator made `block`, on `stream`, and nothing else is using its memory.
    unsafe fn resize(&self, block: &mut Block, size: usize, stream: &Stream) -> Result<(), Error> {
        // SAFETY: the caller's contract.
        unsafe { resize_by_copy(self, block, size, stream) }
    }

    /// Sets `len` bytes from `to` to `byte`.
    ///
    /// # Safety
    ///
    /// The bytes are on this device, and stay the caller's to write until the work is done.
    unsafe fn fill(
        &self,
        to: NonNull<u8>,
        len: usize,
        byte: u8,
        stream: &Stream,
    ) -> Result<(), Error> {
        if let Some(inner) = self.inner() {
            // SAFETY: the caller's contract.
            return unsafe { inner.fill(to, len, byte, stream) };
        }
        if self.device() != Device::Host {
            return Err(Error::Unsupported("filling this device's memory"));
        }
        // SAFETY: the caller's contract.
        unsafe { to.write_bytes(byte, len) };
        Ok(())
    }

    /// Copies `len` bytes between two addresses, each given with its device. At least one is on
    /// this device, and a host allocator is asked only when both are.
    ///
    /// # Safety
    ///
    /// The ranges do not overlap. Until the work is done, the source stays the caller's to read and
    /// the destination the caller's to write.
    unsafe fn copy(
        &self,
        from: (Device, NonNull<u8>),
        to: (Device, NonNull<u8>),
        len: usize,
        stream: &Stream,
    ) -> Result<(), Error> {
        if let Some(inner) = self.inner() {
            // SAFETY: the caller's contract.
            return unsafe { inner.copy(from, to, len, stream) };
        }
        let ((Device::Host, from), (Device::Host, to)) = (from, to) else {
            return Err(Error::Unsupported("copying this device's memory"));
        };
        // SAFETY: the caller's contract.
        unsafe { to.copy_from_nonoverlapping(from, len) };
        Ok(())
    }

    /// Notes that work about to be queued on `stream` uses `block`. That work is ordered after the
    /// block's earlier uses, and the block's reuse after it.
    ///
    /// # Safety
    ///
    /// This allocator made `block`.
    unsafe fn record_use(&self, block: &Block, stream: &Stream) -> Result<(), Error> {
        match self.inner() {
            // SAFETY: the block is the inner allocator's, as `inner` demands.
            Some(inner) => unsafe { inner.record_use(block, stream) },
            None if block.tracked_on().is_some() || self.device() != Device::Host => Err(NO_INNER),
            None => Ok(()),
        }
    }

    /// [`record_use`](Self::record_use) for work that only reads, and so need not follow other reads.
    ///
    /// # Safety
    ///
    /// As for `record_use`.
    #[doc(hidden)]
    unsafe fn record_read(&self, block: &Block, stream: &Stream) -> Result<(), Error> {
        // SAFETY: the caller's contract.
        unsafe { self.record_use(block, stream) }
    }

    /// Waits for the work queued on `stream`. Even after a failure or a panic, none of it runs later.
    fn synchronize(&self, stream: &Stream) -> Result<(), Error> {
        match self.inner() {
            Some(inner) => inner.synchronize(stream),
            None if self.device() != Device::Host => Err(NO_INNER),
            None => Ok(()),
        }
    }

    /// Whether work on `stream` may be going into a graph, and so follows none that is queued. An
    /// arena asks before it passes a slot on.
    fn is_capturing(&self, stream: &Stream) -> bool {
        self.inner().is_some_and(|inner| inner.is_capturing(stream))
    }

    /// Gives up the memory kept for reuse, and says how many bytes.
    fn trim(&self) -> usize {
        self.inner().map_or(0, Allocator::trim)
    }

    /// What the allocator holds now; all zero if it does not count.
    fn usage(&self) -> Usage {
        self.inner().map_or_else(Usage::default, Allocator::usage)
    }

    /// All that it holds, if it counts. The profiler asks at every call.
    #[doc(hidden)]
    fn reserved(&self) -> Option<usize> {
        self.inner().and_then(Allocator::reserved).or_else(|| self.usage().reserved())
    }
}

/// What an [`Allocator`] holds, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// In blocks that have not been given back.
    pub live: usize,
    /// Given back, and kept for reuse.
    pub cached: usize,
    /// What the device could still supply, where that is known.
    pub free: Option<usize>,
}

impl Usage {
    /// A usage whose `free` is not known.
    pub fn new(live: usize, cached: usize) -> Self {
        Self { live, cached, free: None }
    }

    /// All that is held, if the allocator counts.
    pub(super) fn reserved(self) -> Option<usize> {
        (self != Self::default()).then_some(self.live.saturating_add(self.cached))
    }
}
