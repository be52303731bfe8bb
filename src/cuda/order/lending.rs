//! Between the streams of storages and those of cudarc.

use core::any::Any;
use std::sync::{Arc, PoisonError, RwLock, Weak};

use cudarc::driver::{CudaStream, SyncOnDrop, sys::CUresult};

use super::resolve::of_cudarc;
use super::stream::StreamHandle;
use crate::cuda::driver::{Context, DriverError, unless_forked};
use crate::storage::{Error, Stream};

/// The pools' streams that cudarc has been given, each by the address of its `CudaStream`. A stream
/// keeps that alive, so an entry whose stream is alive is never stale.
static LENT: RwLock<Vec<(usize, Weak<dyn Any + Send + Sync>)>> = RwLock::new(Vec::new());

/// A pool's `stream`, for cudarc's calls; `None` for any other.
pub fn lend(stream: &Stream) -> Result<Option<&Arc<CudaStream>>, Error> {
    unless_forked()?;
    let lent = StreamHandle::of(stream).and_then(|handle| handle.state().cudarc()).transpose()?;
    let (Some(queue), Some(lent)) = (stream.queue(), lent) else {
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

#[cfg(test)]
mod tests {
    use cuda_sim::{Config, Sim};

    use super::*;
    use crate::cuda::Pool;

    #[test]
    fn lent_streams_that_are_gone_are_forgotten() {
        let _sim = Sim::new(Config::default());
        let pool = Pool::new(0).unwrap();
        for _ in 0..100 {
            let stream = pool.stream().unwrap();
            // SAFETY: nothing captures.
            unsafe { stream.cudarc() }.unwrap();
        }
        assert!(LENT.read().unwrap().len() < 20);
    }
}
