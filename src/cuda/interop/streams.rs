//! Between the streams of storages and those of cudarc.

use core::any::Any;
use std::sync::{Arc, PoisonError, RwLock, Weak};

use cudarc::driver::{CudaStream, SyncOnDrop, sys::CUresult};

use super::{DriverError, unless_forked};
use crate::cuda::PoolStream;
use crate::cuda::driver::{Context, StreamRef};
use crate::cuda::pool::{cudarc_stream, of_cudarc};
use crate::storage::{Error, Stream};

/// The pools' streams that cudarc has been given, each by the address of its `CudaStream`. A stream
/// keeps that alive, so an entry whose stream is alive is never stale.
static LENT: RwLock<Vec<(usize, Weak<dyn Any + Send + Sync>)>> = RwLock::new(Vec::new());

impl PoolStream {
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
        lend(self)?.ok_or(Error::Unsupported("giving this stream to cudarc"))
    }
}

/// `None` unless `stream` is a pool's.
fn lend(stream: &Stream) -> Result<Option<&Arc<CudaStream>>, Error> {
    unless_forked()?;
    let (Some(queue), Some(lent)) = (stream.queue(), cudarc_stream(stream).transpose()?) else {
        return Ok(None);
    };
    if of_pool(lent).is_none() {
        let mut all = LENT.write().unwrap_or_else(PoisonError::into_inner);
        all.retain(|(_, queue)| queue.strong_count() > 0);
        all.push((Arc::as_ptr(lent).addr(), Arc::downgrade(queue)));
    }
    Ok(Some(lent))
}

/// The pool's stream that `stream` was lent by.
pub fn of_pool(stream: &CudaStream) -> Option<Stream> {
    let address = core::ptr::from_ref(stream).addr();
    let all = LENT.read().unwrap_or_else(PoisonError::into_inner);
    let alive = all.iter().filter(|it| it.0 == address).find_map(|it| it.1.upgrade());
    alive.map(Stream::new)
}

/// A stream that safe code may have: `stream` if it is cudarc's, and else the default stream, which
/// cannot capture.
pub fn to_cudarc(context: Context, stream: &Stream) -> Result<Arc<CudaStream>, Error> {
    // Its owner uses an adopted stream without asking for it, and `of_pool` must know it.
    lend(stream)?;
    match stream.queue().and_then(|queue| queue.clone().downcast().ok()) {
        Some(stream) => Ok(stream),
        None => Ok(context.cudarc_default_stream()?),
    }
}

/// Orders later work on `user` after the work on `earlier`.
pub fn order(user: StreamRef<'_>, earlier: StreamRef<'_>) -> Result<(), Error> {
    match (user.capture()?, earlier.capture()?) {
        (ours, theirs) if ours == theirs => user.wait_for(earlier)?,
        // No event crosses the edge of a capture.
        (_, None) => earlier.synchronize()?,
        _ => return Err(Error::Unsupported("ordering a stream after a capture that it is not in")),
    }
    Ok(())
}

/// Reports `error` where cudarc's traits return none: as the result of the context's next call. A
/// capture is broken too, so that no graph holds the call that follows.
pub fn refuse<'a>(stream: &CudaStream, likely: Context, error: &Error) -> SyncOnDrop<'a> {
    if let Ok(stream) = of_cudarc(stream, likely) {
        stream.break_capture();
    }
    let code = match error {
        Error::OutOfMemory(_) => CUresult::CUDA_ERROR_OUT_OF_MEMORY,
        _ if DriverError::of(error).is_some() => CUresult::CUDA_ERROR_UNKNOWN,
        _ => CUresult::CUDA_ERROR_NOT_SUPPORTED,
    };
    stream.context().record_err::<()>(Err(cudarc::driver::DriverError(code)));
    SyncOnDrop::Sync(None)
}
