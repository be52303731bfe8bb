//! The public handle of a pinned pool.

use core::fmt;
use std::sync::Arc;

use super::allocator::Pinned;
use super::mapping::Inherited;
use crate::cuda::driver::Context;
use crate::cuda::order::Patience;
use crate::storage::{Allocator, Error, Usage, out_of_memory};

/// A pool of page-locked host memory, which every device can reach. Clones share the pool.
///
/// The CPU is not ordered with any stream, so a freed block is reused only once its copies are
/// complete.
///
/// ```
/// # #[cfg(not(target_os = "linux"))] return Ok(());
/// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
/// use tensalloc::cuda::{PinnedBuffer, PinnedPool};
///
/// let pinned = PinnedPool::new(0)?;
/// let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// let batch = PinnedBuffer::from_slice(&pinned, &[1.0f32; 1024])?;
/// let on_device = stream.clone_htod(&batch)?; // returns at once
/// drop(batch); // reused only after the copy
/// assert_eq!(pinned.usage().live, 0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Allocating takes the pool's lock, and waits for the device only when memory has run out. Freeing
/// never waits. Giving memory back, in [`trim`](Self::trim) or with the last clone and block, waits
/// for the whole device.
///
/// A block may be freed in a host callback. A forked child can read and drop its blocks, and gets an error
/// if it allocates. Linux copies pinned pages during a fork, so fork before the pool is large.
#[derive(Clone)]
pub struct PinnedPool(Arc<Pinned>);

impl PinnedPool {
    /// An empty pool. Raw streams that it is given, and the default stream, are those of the GPU with
    /// this ordinal.
    pub fn new(ordinal: u16) -> Result<Self, Error> {
        Self::open(ordinal, Inherited::Copied)
    }

    /// A pool whose memory the child of a fork shares, as it shares PyTorch's own.
    #[doc(hidden)]
    pub fn shared_with_children(ordinal: u16) -> Result<Self, Error> {
        Self::open(ordinal, Inherited::Shared)
    }

    fn open(ordinal: u16, inherited: Inherited) -> Result<Self, Error> {
        let pinned = Arc::new(Pinned::new(Context::open(ordinal)?, inherited));
        out_of_memory::watch(Arc::<Pinned>::downgrade(&pinned));
        Ok(Self(pinned))
    }

    pub(super) fn shared(&self) -> &Arc<Pinned> {
        &self.0
    }

    /// Stops the pool from growing beyond `limit` bytes, and trims it if it holds more. Memory is
    /// pinned in units of 2 MiB.
    pub fn set_limit(&self, limit: Option<usize>) {
        self.0.set_limit(limit.unwrap_or(usize::MAX));
    }

    /// Waits for the copies of freed blocks, unpins all idle memory, and says how many bytes.
    pub fn trim(&self) -> usize {
        self.0.trim()
    }

    /// As [`trim`](Self::trim), but it leaves the memory whose copies are not complete.
    #[doc(hidden)]
    pub fn trim_completed(&self) -> usize {
        self.0.unpin_idle(Patience::Ask)
    }

    /// What the pool holds now.
    pub fn usage(&self) -> Usage {
        self.0.usage()
    }

    /// How many ranges the pool has registered with the driver, and their bytes.
    #[doc(hidden)]
    pub fn registered(&self) -> (usize, usize) {
        self.0.registered()
    }

    /// The pool as a source of host [`Storage`](crate::Storage)s.
    ///
    /// A freed block is reused only after the work on the stream that it was made on, the work on each
    /// stream given to [`record_use`](crate::Storage::record_use), and every launch of a graph that one
    /// of those was capturing when the block was made or the use recorded.
    ///
    /// These storages refuse cudarc's per-thread default stream, on which a `PinnedBuffer` works. Put no
    /// [`Cache`](crate::host::Cache) around this allocator: each reuse would wait for the default stream.
    ///
    /// ```
    /// # #[cfg(not(target_os = "linux"))] return Ok(());
    /// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
    /// use tensalloc::Storage;
    /// use tensalloc::cuda::{PinnedPool, Pool};
    ///
    /// // SAFETY: only storages copy this memory, and they wait for their copies.
    /// let pinned = Storage::builder().allocator(unsafe { PinnedPool::new(0)?.allocator() });
    /// let on_device = Pool::new(0)?.stream()?.builder().filled(4, 7)?;
    /// assert_eq!(pinned.copy_of(&on_device)?.as_slice::<u8>()?, [7; 4]);
    /// # Ok::<(), tensalloc::storage::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// A storage gives out plain slices, and a device's copy of one, such as cudarc's `memcpy_htod`,
    /// goes on after the call and its borrow have ended. For each such copy, whoever makes it:
    ///
    /// - Its stream is one that the block's reuse waits for, as above.
    /// - Until it is complete, the host does not write the bytes, nor read them if the copy writes.
    ///
    /// ```compile_fail,E0133
    /// tensalloc::cuda::PinnedPool::new(0).unwrap().allocator();
    /// ```
    ///
    /// The pool itself is no allocator:
    ///
    /// ```compile_fail,E0277
    /// let pinned = tensalloc::cuda::PinnedPool::new(0).unwrap();
    /// tensalloc::Storage::builder().allocator(std::sync::Arc::new(pinned));
    /// ```
    pub unsafe fn allocator(&self) -> Arc<dyn Allocator> {
        self.0.clone()
    }
}

impl fmt::Debug for PinnedPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Usage { live, cached, .. } = self.usage();
        f.debug_struct("PinnedPool").field("live", &live).field("cached", &cached).finish()
    }
}
