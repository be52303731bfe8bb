//! One device's pool. `docs/cuda.md` follows an allocation through it.
//!
//! The invariant: every free byte carries a mark that follows all work that may use it. A stream gets the
//! byte only if its own later work follows that mark, and the byte is unmapped only once the mark is done.
//!
//! | Word | Meaning |
//! |---|---|
//! | lane | A timeline of work: a stream, its part in a capture, or its blocks that are known by pointer |
//! | mark | A sync point on a lane. An event, or the end of all the device's work, proves it done |
//! | piece | A stretch of addresses: a block, free memory, or a hole with no memory behind it |
//! | ticket | A block's header, which is on the host and is read without the lock |
//! | unit | One of the driver's handles, which is mapped, moved and released as a whole |
//! | queue | The state of a stream that the pool keeps alive |
//! | visit | One call's stream, resolved to its lane |
//! | habit | The detector of loops, in which moving memory does not pay |
//!
//! | Without a lock | Under the device's lock |
//! |---|---|
//! | `cache`s and the `directory`, over `tickets` | `state`: `pieces`; `order` of each `lane`; `device_events`; `backing` |
//! | `allocator`, `queue`, `stream`, `resolve`, `global`, `regions` | `visit`, `search`, `gather`, `grow` by `habit`, `shrink` |
//! | `pointers`, and over them `raw` with `successions` | `uses` and `free` of `users`, `capture`, `stats`, `inspect` |

mod allocator;
mod backing;
mod cache;
mod capture;
mod device_events;
mod directory;
mod free;
mod gather;
mod global;
mod grow;
mod habit;
mod inspect;
mod lane;
mod ledger;
mod lock;
mod mark;
mod order;
mod pieces;
mod pointers;
mod queue;
mod raw;
mod regions;
mod resolve;
mod search;
mod shrink;
mod state;
mod stats;
mod stream;
mod successions;
mod tickets;
mod tuning;
mod users;
mod uses;
mod visit;

use core::fmt;
use core::ops::Range;
use std::sync::{Arc, MutexGuard};

pub use capture::Graph;
pub use regions::Contents;
pub(super) use resolve::{cudarc_stream, driver_stream, is_capturing, of_cudarc};
pub use stats::PoolStats;
pub use stream::PoolStream;

use self::cache::SharedCaches;
use self::directory::Directory;
use self::lane::Kind;
use self::ledger::Ledger;
use self::lock::Lock;
use self::queue::{Keeper, Queue};
use self::regions::Regions;
use self::search::Need;
use self::state::State;
use self::successions::Successions;
use self::tickets::{PieceId, Tickets};
use super::driver::{self, Context};
use crate::storage::{Error, OutOfMemory, Stream};

pub(super) mod hidden {
    pub use super::cache::Cache;
    pub use super::directory::Directory;
    pub use super::inspect::{BlockState, Segment, SegmentBlock};
    pub use super::mark::LaneId;
    pub use super::pointers::{Captures, Request};
    pub use super::tickets::{PieceId, Tickets};
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/cuda.md")]
struct Manual;

/// A stream-ordered pool of one GPU's memory. Clones share the pool.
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
    /// Where every block is, unless memory comes from the driver's pool.
    range: Option<Range<u64>>,
    tickets: Arc<Tickets>,
    legacy: Arc<Queue>,
    /// The live blocks that are known by pointer, and the freed ones.
    directory: Directory,
    shared_caches: Arc<SharedCaches>,
    successions: Successions,
    ledger: Arc<Ledger>,
    regions: Regions,
    state: Lock<State>,
}

impl Pool {
    /// An empty pool for the GPU with this ordinal. Most programs want [`global`](Self::global).
    ///
    /// Dropping the last clone, stream, graph and storage waits for pending frees and gives the memory
    /// back. What is in a raw block that was never freed, or in a foreign graph that is alive, leaks.
    pub fn new(ordinal: u16) -> Result<Self, Error> {
        Self::with(Context::open(ordinal)?, Arc::default(), Regions::default())
    }

    fn with(context: Context, ledger: Arc<Ledger>, regions: Regions) -> Result<Self, Error> {
        let tickets = Arc::<Tickets>::default();
        let mut state = State::new(context, Arc::clone(&tickets), Arc::clone(&ledger))?;
        let legacy = Arc::new(Queue::new(Keeper::Legacy(context), state.order.next_id()));
        state.order.open(Kind::Own(Arc::clone(&legacy)), None);
        Ok(Self(Arc::new(Shared {
            context,
            range: state.backing.range(),
            tickets,
            legacy,
            directory: Directory::default(),
            shared_caches: Arc::clone(&state.shared_caches),
            successions: Successions::default(),
            ledger,
            regions,
            state: Lock::new(state),
        })))
    }

    /// The GPU's index.
    pub fn ordinal(&self) -> u16 {
        self.0.context.ordinal()
    }

    /// Waits for pending frees, gives all idle memory back to the driver, and says how many bytes.
    ///
    /// If a block was freed by pointer, or its free could record no event, this waits for the whole
    /// device, as `cudaFree` does. Running out of memory trims too.
    pub fn trim(&self) -> usize {
        self.0.with_regions().map(Shared::shrink).sum()
    }

    /// Stops the pool from growing beyond `limit` bytes, and trims it if it holds more. A pool and its
    /// [regions](Self::region) have one limit between them.
    pub fn set_limit(&self, limit: Option<usize>) {
        let ledger = &self.0.ledger;
        ledger.set_limit(limit.unwrap_or(usize::MAX));
        if ledger.resident() > ledger.limit() {
            self.0.shrink_all_that_share_the_limit();
        }
    }

    /// Whether a stream may be made to wait for another's pending free, where the pool would otherwise
    /// grow. It may, by default. Forbidding it keeps streams independent, and takes more memory.
    pub fn set_stream_waits(&self, allowed: bool) {
        if let Ok(mut state) = self.0.lock() {
            state.may_wait = allowed;
        }
    }

    /// Lets the GPU with the ordinal `peer` read and write this pool's memory, present and future.
    pub fn grant_access(&self, peer: u16) -> Result<(), Error> {
        self.0.with_regions().try_for_each(|pool| {
            let mut state = pool.lock()?;
            if state.backing.is_open_to(peer) {
                return Ok(());
            }
            if !Context::open(peer)?.can_access(pool.context)? {
                return Err(Error::Unsupported("peer access between these two GPUs"));
            }
            Ok(state.backing.open_to(peer)?)
        })
    }
}

impl Shared {
    /// The device's lock. A forked child is refused it, since a thread of the parent's may hold it.
    #[inline]
    fn lock(&self) -> Result<MutexGuard<'_, State>, Error> {
        driver::unless_forked()?;
        Ok(self.state.lock())
    }

    /// A storage's block of `size` bytes, for a request of `asked`.
    #[inline]
    fn allocate(&self, size: usize, asked: usize, stream: &Stream) -> Result<PieceId, Error> {
        self.obtain(size, asked, |state, need| {
            let visit = self.visit(state, stream)?;
            if !state.strangers.is_empty()
                && !state.backing.is_open_to(visit.stream.context().ordinal())
            {
                return Err(Error::Unsupported("a block for a stream whose GPU cannot reach it"));
            }
            let found = state.allocate(visit, size, need);
            state.leave(visit);
            let id = found?;
            if self.queue(stream).is_none_or(|queue| queue.lane != visit.lane) {
                state.track(id, visit.lane, Some(stream));
            }
            Ok(id)
        })
    }

    /// Calls `take` under the lock for a block of `size` bytes, and again with more need while memory
    /// is short.
    #[inline]
    fn obtain(
        &self,
        size: usize,
        asked: usize,
        take: impl Fn(&mut State, Need) -> Result<PieceId, Error>,
    ) -> Result<PieceId, Error> {
        let attempt = |need| {
            let state = &mut *self.lock()?;
            if size > state.backing.total {
                return Err(state.shortage(size));
            }
            self.regions.unless_paused()?;
            take(state, need)
        };
        match attempt(Need::Ordinary) {
            Err(Error::OutOfMemory(_)) => self.insist(asked, &|| attempt(Need::Pressing)),
            result => result,
        }
    }

    /// Tries with all idle memory moved; then with pending frees waited for and idle memory released.
    #[cold]
    fn insist(
        &self,
        asked: usize,
        attempt: &dyn Fn() -> Result<PieceId, Error>,
    ) -> Result<PieceId, Error> {
        for shrink in [false, true] {
            if shrink {
                self.shrink_all_that_share_the_limit();
            }
            match attempt() {
                Err(Error::OutOfMemory(_)) => {}
                result => return result,
            }
        }
        let mut shortage = OutOfMemory::new(self.context.device(), asked);
        shortage.usage = self.usage();
        shortage.usage.free = self.context.memory().ok().map(|memory| memory.free);
        Err(shortage.into())
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.shrink();
        if let Ok(mut state) = self.lock() {
            let graphs = state.order.finish_own_graphs();
            if !graphs.is_empty() {
                graphs.into_iter().for_each(|lane| state.settle(lane));
                state.give_back();
            }
            state.backing.close();
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.0.context.device()).field(&self.stats()).finish()
    }
}
