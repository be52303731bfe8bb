//! [`Pool`], and the streams and graphs that hold one.
//!
//! The invariant: a call uses a cache only for a block that has stayed on one stream outside any capture,
//! and takes the device's lock for every other. The lock is never held while the host waits for the
//! program's work, since a host callback may be freeing a block.

mod capture;
mod global;
mod inspect;
mod pointers;
mod raw;
mod region_table;
mod regions;
mod storages;
mod stream;

use core::fmt;
use core::ops::Range;
use std::sync::{Arc, MutexGuard, Weak};

pub use capture::Graph;
pub use pointers::{Captures, Request};
use region_table::RegionTable;
pub use regions::Contents;
pub use stream::PoolStream;

use super::cache::{BlockId, Cache, Directory, Headers, SharedCaches};
use super::lock::Lock;
use super::memory::{Ledger, Memory};
use super::placer::Placer;
use super::policy::Pressure;
use super::uses::{BlockUses, Released};
use crate::cuda::driver::{self, Context};
use crate::cuda::order::HandleReuse;
use crate::storage::{Error, OutOfMemory};

/// A stream-ordered pool of one GPU's memory. Clones share the pool.
///
/// For host memory, see [`PinnedPool`](crate::cuda::PinnedPool), or `shared::Pool` between processes.
///
/// The pool returns memory to the driver only at a [`trim`](Self::trim), or in a *shortage*: when the
/// GPU or the limit has no room left. On a GPU without virtual memory management, it may also return
/// idle memory before it takes more.
///
/// The pool stays consistent if any driver call fails. A forked child can drop its storages, and gets an
/// error if it allocates.
///
/// ```
/// # #[cfg(not(target_os = "linux"))] return Ok(());
/// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
/// use tensalloc::cuda::Pool;
///
/// let pool = Pool::global(0)?;
/// let stream = pool.stream()?;
/// let weights = stream.builder().copy_of_slice(&[1.0f32, 2.0, 3.0])?;
/// assert_eq!(pool.stats().live, 512);
/// drop(weights);
/// # Ok::<(), tensalloc::storage::Error>(())
/// ```
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    context: Context,
    /// Where blocks are, but for stitches that found no room. `None` if memory comes from the driver's pool.
    range: Option<Range<u64>>,
    headers: Arc<Headers>,
    /// The legacy stream's freed storages.
    legacy_cache: Arc<Cache>,
    /// The blocks that are known by pointer, and the caches of the freed ones.
    directory: Arc<Directory>,
    shared_caches: SharedCaches,
    handle_reuse: HandleReuse,
    ledger: Arc<Ledger>,
    /// `None` unless this pool is a region.
    parent: Option<Weak<Shared>>,
    regions: RegionTable<Pool>,
    books: Lock<Books>,
}

/// What the device's lock guards.
struct Books {
    placer: Placer,
    uses: BlockUses,
}

/// What the handle of one of the pool's streams keeps alive.
struct Attachment {
    pool: Pool,
    cache: Arc<Cache>,
}

impl Pool {
    /// An empty pool for the GPU with this ordinal. Most programs want [`global`](Self::global).
    ///
    /// Dropping the last clone, stream, graph and storage waits for pending frees and gives the memory
    /// back. What is in a raw block that was never freed, or in a foreign graph that is alive, leaks.
    /// So may the raw blocks of a graph that was dropped just before, since unseen streams may still use them.
    pub fn new(ordinal: u16) -> Result<Self, Error> {
        Self::with(Context::open(ordinal)?, Arc::default(), None)
    }

    fn with(
        context: Context,
        ledger: Arc<Ledger>,
        parent: Option<Weak<Shared>>,
    ) -> Result<Self, Error> {
        let memory = Memory::new(context, Arc::clone(&ledger))?;
        let (range, shared_caches) = (memory.range(), SharedCaches::default());
        let (headers, directory, legacy_cache) =
            <(Arc<Headers>, Arc<Directory>, Arc<Cache>)>::default();
        let placer = Placer::new(
            memory,
            headers.clone(),
            directory.clone(),
            legacy_cache.clone(),
            shared_caches.clone(),
        );
        Ok(Self(Arc::new(Shared {
            context,
            range,
            headers,
            legacy_cache,
            directory,
            shared_caches,
            handle_reuse: HandleReuse::default(),
            ledger,
            parent,
            regions: RegionTable::new(),
            books: Lock::new(Books { placer, uses: BlockUses::default() }),
        })))
    }

    /// The GPU's index.
    #[inline]
    pub fn ordinal(&self) -> u16 {
        self.0.context.ordinal()
    }

    /// Waits for pending frees, gives all idle memory back to the driver, and says how many bytes.
    ///
    /// If a block was freed by pointer, or its free could record no event, this waits for the whole
    /// device, as `cudaFree` does, and for each GPU that has access. Running out of memory trims too.
    pub fn trim(&self) -> usize {
        self.0.with_regions().map(Shared::trim).sum()
    }

    /// The limit that [`set_limit`](Self::set_limit) set.
    pub fn limit(&self) -> Option<usize> {
        Some(self.0.ledger.limit()).filter(|&limit| limit != usize::MAX)
    }

    /// Stops the pool from growing beyond `limit` bytes, and trims it if it holds more. A pool and its
    /// [regions](Self::region) have one limit between them.
    pub fn set_limit(&self, limit: Option<usize>) {
        let ledger = &self.0.ledger;
        ledger.set_limit(limit.unwrap_or(usize::MAX));
        if ledger.resident() > ledger.limit() {
            self.0.trim_family();
        }
    }

    /// Whether a stream may be made to wait for another's pending free, where the pool would otherwise
    /// grow. It may, by default. Forbidding it keeps streams independent, and takes more memory.
    pub fn set_stream_waits(&self, allowed: bool) {
        if let Ok(mut books) = self.0.lock() {
            books.placer.set_stream_waits(allowed);
        }
    }

    /// Lets the GPU with the ordinal `peer` read and write this pool's memory, present and future.
    pub fn grant_access(&self, peer: u16) -> Result<(), Error> {
        self.0.with_regions().try_for_each(|pool| {
            let placer = &mut pool.lock()?.placer;
            if placer.memory().is_open_to(peer) {
                return Ok(());
            }
            if !Context::open(peer)?.can_access(pool.context)? {
                return Err(Error::Unsupported("peer access between these two GPUs"));
            }
            Ok(placer.memory_mut().open_to(peer)?)
        })
    }
}

impl Shared {
    /// The device's lock. A forked child is refused it, since a thread of the parent's may hold it.
    #[inline]
    fn lock(&self) -> Result<MutexGuard<'_, Books>, Error> {
        driver::unless_forked()?;
        Ok(self.books.lock())
    }

    /// Drops streams that a use set has let go of. Call it without the lock.
    fn drop_streams(&self, released: Released) {
        if !released.is_empty() {
            // Dropping a cudarc stream makes its context current.
            let _entered = self.context.enter();
            drop(released);
        }
    }

    /// Waits for every pending free that can be waited for, releases all idle memory, and says how much.
    fn trim(&self) -> usize {
        let Ok(pending) = self.lock().map(|mut books| books.placer.begin_trim()) else {
            return 0;
        };
        let proved = pending.wait(|ordinal| self.knows_of_capture(ordinal));
        self.lock().map_or(0, |mut books| books.placer.finish_trim(proved))
    }

    /// Whether a capture may be under way on the GPU with this ordinal. Only the pool that a capture is
    /// announced to, or allocates from, knows of it, so this asks each that it can find.
    fn knows_of_capture(&self, ordinal: u16) -> bool {
        let parent = self.parent.as_ref().and_then(Weak::upgrade);
        let roots = [parent.as_deref().or(Some(self)), Pool::existing(ordinal).map(|it| &*it.0)];
        let mut pools = roots.into_iter().flatten().flat_map(Self::with_regions);
        pools.any(|it| it.lock().is_ok_and(|books| books.placer.timelines().may_be_capturing()))
    }

    /// Calls `take` under the lock for a block of `size` bytes, which is `asked` rounded up, and again
    /// with more pressure while memory is short.
    #[inline]
    fn obtain(
        &self,
        size: usize,
        asked: usize,
        take: impl Fn(&mut Books, Pressure) -> Result<BlockId, Error>,
    ) -> Result<BlockId, Error> {
        let attempt = |pressure| {
            let books = &mut *self.lock()?;
            if size > books.placer.memory().capacity() {
                return Err(books.placer.memory().shortage(size));
            }
            self.regions.unless_paused()?;
            take(books, pressure)
        };
        match attempt(Pressure::Normal) {
            Err(Error::OutOfMemory(_)) => self.retry(asked, &attempt),
            result => result,
        }
    }

    /// Tries with all idle memory on offer, and then once more after a trim.
    #[cold]
    fn retry(
        &self,
        asked: usize,
        attempt: &dyn Fn(Pressure) -> Result<BlockId, Error>,
    ) -> Result<BlockId, Error> {
        for pressure in [Pressure::Shortage, Pressure::LastResort] {
            if pressure == Pressure::LastResort {
                self.trim_family();
            }
            match attempt(pressure) {
                Err(Error::OutOfMemory(_)) => {}
                result => return result,
            }
        }
        let mut shortage = OutOfMemory::new(self.context.device(), asked);
        shortage.usage = self.usage();
        shortage.usage.free = self.context.memory().ok().map(|memory| memory.free);
        Err(shortage.with_limit(self.ledger.limit()).into())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.trim();
        if let Ok(mut books) = self.lock() {
            books.placer.close();
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.0.context.device()).field(&self.stats()).finish()
    }
}
