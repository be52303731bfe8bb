//! The pool's own streams.

use core::ffi::c_void;
use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::Pool;
use super::lane::{Key, Kind};
use super::queue::{Keeper, Queue};
use super::resolve::of_cudarc;
use crate::cuda::driver::OwnedStream;
use crate::storage::{Allocator, Builder, Error, Storage, Stream};

/// What a [`PoolStream`] and its storages count.
pub struct Own {
    pub queue: Arc<Queue>,
    pub pool: Pool,
}

impl Drop for Own {
    fn drop(&mut self) {
        self.queue.abandon();
    }
}

/// A counted stream on which its [`Pool`] reuses blocks with no lock and no driver call.
///
/// It dereferences to the [`Stream`] that storages and allocators take, and any thread may use it.
///
/// ```
/// # #[cfg(not(target_os = "linux"))] return Ok(());
/// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
/// let pool = tensalloc::cuda::Pool::new(0)?;
/// let stream = pool.stream()?;
/// let address = stream.builder().zeroed(1024)?.as_ptr();
/// // The fill may still be queued, but this one follows it.
/// assert_eq!(stream.builder().filled(1024, 1)?.as_ptr(), address);
/// stream.synchronize()?;
/// # Ok::<(), tensalloc::storage::Error>(())
/// ```
#[derive(Clone)]
pub struct PoolStream {
    stream: Stream,
    pub(super) own: Arc<Own>,
}

impl Pool {
    /// A new stream, which is not ordered with the legacy default stream.
    pub fn stream(&self) -> Result<PoolStream, Error> {
        self.open(Keeper::Owned(OwnedStream::new(self.0.context)?))
    }

    /// Makes a cudarc stream of this device one of the pool's own: for a stream that a framework has
    /// made, or one with a priority.
    ///
    /// # Safety
    ///
    /// From now on, the stream begins or joins a capture only through [`PoolStream::capture`] on the
    /// result.
    pub unsafe fn adopt_stream(&self, stream: Arc<CudaStream>) -> Result<PoolStream, Error> {
        let theirs = of_cudarc(&stream, self.0.context)?;
        if theirs.context() != self.0.context {
            return Err(Error::Unsupported("adopting a stream of another device"));
        }
        if theirs.is_per_thread() {
            return Err(Error::Unsupported("adopting the per-thread default stream"));
        }
        self.open(Keeper::Adopted(self.0.context, ManuallyDrop::new(stream)))
    }

    fn open(&self, keeper: Keeper) -> Result<PoolStream, Error> {
        if keeper.stream().is_capturing()? {
            return Err(Error::Unsupported("adopting a stream that is capturing"));
        }
        let key = Key::Stream(keeper.stream().id()?);
        let mut state = self.0.lock()?;
        state.sweep();
        // A stream that was foreign until now keeps its lane, which its blocks' records name.
        let known = state.order.find(key).filter(|&lane| state.order[lane].queue().is_none());
        let lane = known.unwrap_or_else(|| state.order.open(Kind::Foreign, Some(key)));
        let queue = Arc::new(Queue::new(keeper, lane));
        state.order[lane].kind = Kind::Own(Arc::clone(&queue));
        let own = Arc::new(Own { queue, pool: self.clone() });
        Ok(PoolStream { stream: Stream::new(own.clone()), own })
    }
}

impl PoolStream {
    /// A builder of storages on this stream. They come from its pool, unless the thread that makes them
    /// is in a [`Scope`](crate::storage::Scope) or an arena's run for this device.
    pub fn builder(&self) -> Builder {
        let pool = Arc::new(self.own.pool.clone());
        Storage::builder().allocator_outside_scopes(pool).stream(self.stream.clone())
    }

    /// The `CUstream`, to queue work on. Do not destroy it, and capture only through
    /// [`capture`](Self::capture).
    pub fn handle(&self) -> *mut c_void {
        self.own.queue.stream().handle()
    }

    /// Blocks the host until the work queued so far is done.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.own.pool.synchronize(self)
    }
}

impl Deref for PoolStream {
    type Target = Stream;

    #[inline]
    fn deref(&self) -> &Stream {
        &self.stream
    }
}

impl fmt::Debug for PoolStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PoolStream({:p} on {})", self.handle(), self.own.pool.device())
    }
}
