//! The pool's own streams.

use core::ffi::c_void;
use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::{Attachment, Pool};
use crate::cuda::driver::OwnedStream;
use crate::cuda::order::{Key, StreamHandle, StreamOwner, StreamState, lending, of_cudarc};
use crate::cuda::pool::cache::Cache;
use crate::storage::{Allocator, Builder, Error, Storage, Stream};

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
///
/// # Other streams
///
/// Prefer a pool's streams, or the legacy default stream, which the pool treats in the same way. Any
/// other stream works too, with these differences:
///
/// - Each allocation and free takes a lock and asks the driver whether the stream is being captured.
///   Each free records an event.
/// - A [`Buffer`](crate::cuda::Buffer) records an event after every use, and cannot be captured in a
///   graph. If another framework may write its bytes, every use is also preceded by a wait. On a pool's
///   streams a buffer costs no event on its own stream, and on another only a wait where two uses
///   conflict.
/// - A host callback must not free a block. On a pool's stream it may, unless the block has been on
///   another stream or in a capture.
/// - The stream must outlive the blocks that were made or used on it. After that it may be destroyed
///   with work pending.
///
/// The pool notices captures that you begin on such streams, even across several. A block that a
/// capture makes, uses or frees stays reserved until the graph and its launches are gone.
#[derive(Clone)]
pub struct PoolStream {
    stream: Stream,
    handle: Arc<StreamHandle>,
}

impl Pool {
    /// A new stream, which is not ordered with the legacy default stream.
    pub fn stream(&self) -> Result<PoolStream, Error> {
        self.open(StreamOwner::Owned(OwnedStream::new(self.0.context)?))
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
        self.open(StreamOwner::Adopted(self.0.context, ManuallyDrop::new(stream)))
    }

    fn open(&self, owner: StreamOwner) -> Result<PoolStream, Error> {
        if owner.stream().is_capturing()? {
            return Err(Error::Unsupported("adopting a stream that is capturing"));
        }
        let key = Key::Stream(owner.stream().id()?);
        let cache = Arc::<Cache>::default();
        let state = self.0.lock()?.placer.adopt(owner, key, Arc::clone(&cache));
        let handle = Arc::new(StreamHandle::new(state, Attachment { pool: self.clone(), cache }));
        Ok(PoolStream { stream: Stream::new(handle.clone()), handle })
    }
}

impl PoolStream {
    pub(super) fn pool(&self) -> &Pool {
        &self.handle.attachment::<Attachment>().expect("a pool made the handle").pool
    }

    pub(super) fn state(&self) -> &StreamState {
        self.handle.state()
    }

    /// A builder of storages on this stream. They come from its pool, unless the thread that makes them
    /// is in a [`Scope`](crate::storage::Scope) or an arena's run for this device.
    pub fn builder(&self) -> Builder {
        let pool = Arc::new(self.pool().clone());
        Storage::builder().allocator_outside_scopes(pool).stream(self.stream.clone())
    }

    /// The `CUstream`, to queue work on. Do not destroy it, and capture only through
    /// [`capture`](Self::capture).
    pub fn handle(&self) -> *mut c_void {
        self.state().stream().handle()
    }

    /// This stream, for cudarc's copies and launches and for `CudaBlas::new`. A clone of the result
    /// stays valid after the `PoolStream` has gone.
    ///
    /// A stream that cudarc made needs no `unsafe`: a [`Buffer`](crate::cuda::Buffer) works on it too,
    /// for an event after each use.
    ///
    /// # Safety
    ///
    /// The stream begins and ends a capture only through [`capture`](Self::capture), and joins none.
    /// The pool does not ask the driver about its own streams, so it would reuse the graph's memory.
    pub unsafe fn cudarc(&self) -> Result<&Arc<CudaStream>, Error> {
        lending::lend(self)?.ok_or(Error::Unsupported("giving this stream to cudarc"))
    }

    /// Blocks the host until the work queued so far is done.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.pool().synchronize(self)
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
        write!(f, "PoolStream({:p} on {})", self.handle(), self.pool().device())
    }
}
