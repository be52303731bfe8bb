//! A stream of the library's own, which cudarc may borrow for longer than its owner lives.

use core::{mem, ptr};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::driver::{CudaStream, sys};

use super::error::Result;
use super::library::{call, is_forked};
use super::{Context, StreamRef};

/// Streams whose owner has gone while cudarc could still reach them.
static ORPHANS: Mutex<Vec<(Arc<CudaStream>, OwnedStream)>> = Mutex::new(Vec::new());

/// Destroys the orphans that nothing can reach any more.
fn sweep() {
    let mut orphans = ORPHANS.lock().unwrap_or_else(PoisonError::into_inner);
    let unreachable =
        Vec::from_iter(orphans.extract_if(.., |it| Arc::get_mut(&mut it.0).is_some()));
    drop(orphans);
    drop(unreachable);
}

/// A stream that is not ordered with the legacy stream, and is destroyed when dropped.
#[derive(Debug)]
pub struct OwnedStream {
    stream: StreamRef<'static>,
    lent: OnceLock<Arc<CudaStream>>,
}

impl OwnedStream {
    /// A new stream on the device of `context`.
    pub fn new(context: Context) -> Result<Self> {
        let (mut raw, flags) =
            (ptr::null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: `raw` is writable.
        context.run(|| unsafe { call!(cuStreamCreate(&mut raw, flags)) })?;
        sweep();
        // SAFETY: only `drop` destroys the stream, and `as_ref` lends it for no longer than `self` lives.
        Ok(Self { stream: unsafe { StreamRef::new(context, raw.cast()) }, lent: OnceLock::new() })
    }

    /// The stream, for as long as this lives.
    #[inline]
    pub fn as_ref(&self) -> StreamRef<'_> {
        self.stream
    }

    /// Whether a clone of [`cudarc`](Self::cudarc)'s result is alive.
    pub fn is_lent(&self) -> bool {
        self.lent.get().is_some_and(|lent| Arc::strong_count(lent) > 1)
    }

    /// The stream, for cudarc's calls. A clone puts its destruction off.
    pub fn cudarc(&self) -> Result<&Arc<CudaStream>> {
        match self.lent.get() {
            Some(lent) => Ok(lent),
            // SAFETY: `drop` spares the handle while a clone exists.
            None => unsafe { self.stream.lend() }.map(|lent| self.lent.get_or_init(|| lent)),
        }
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        let stream = self.stream;
        if let Some(mut lent) = self.lent.take()
            && Arc::get_mut(&mut lent).is_none()
        {
            let orphan = (lent, Self { stream, lent: OnceLock::new() });
            return match is_forked() {
                true => mem::forget(orphan),
                false => ORPHANS.lock().unwrap_or_else(PoisonError::into_inner).push(orphan),
            };
        }
        // SAFETY: nothing borrows the handle any more. Work that is queued still runs.
        let _ = stream.context().run(|| unsafe { call!(cuStreamDestroy_v2(stream.raw())) });
    }
}
