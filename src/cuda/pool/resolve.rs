//! What a storage's [`Stream`] stands for: a raw handle, a pool's stream or cudarc's.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::stream::Own;
use crate::cuda::driver::{self, Context, StreamRef};
use crate::storage::{Error, Stream};

/// The legacy default stream of a device that need not be the pool's, which null cannot say.
pub struct Legacy(pub Context);

/// The driver's stream behind `stream`. A raw handle is taken to be on the device of `context`.
pub fn driver_stream(context: Context, stream: &Stream) -> Result<StreamRef<'_>, Error> {
    if let Some(handle) = stream.as_raw() {
        // SAFETY: `Stream::from_raw` demands a stream that outlives the value.
        return Ok(unsafe { StreamRef::new(context, handle) });
    }
    if let Some(own) = stream.downcast_ref::<Own>() {
        return Ok(own.queue.stream());
    }
    if let Some(&Legacy(context)) = stream.downcast_ref() {
        return Ok(StreamRef::legacy(context));
    }
    let theirs = stream.downcast_ref::<CudaStream>();
    of_cudarc(theirs.ok_or(Error::Unsupported("a stream that is not CUDA's, on a GPU,"))?, context)
}

/// The driver's stream behind cudarc's, whose context is most often `likely`.
pub fn of_cudarc(stream: &CudaStream, likely: Context) -> Result<StreamRef<'_>, Error> {
    StreamRef::of_cudarc(stream, likely)?
        .ok_or(Error::Unsupported("a stream outside its device's primary context"))
}

/// A pool's `stream`, for cudarc's calls; `None` for any other.
pub fn cudarc_stream(stream: &Stream) -> Option<driver::Result<&Arc<CudaStream>>> {
    stream.downcast_ref::<Own>()?.queue.cudarc()
}

/// Whether work on `stream` may be going into a graph.
pub fn is_capturing(context: Context, stream: &Stream) -> bool {
    if let Some(own) = stream.downcast_ref::<Own>() {
        return own.queue.is_capturing();
    }
    // The legacy stream cannot be captured, and answers with an error while another is.
    let theirs = driver_stream(context, stream).ok().filter(|it| it.handle().addr() > 1);
    theirs.is_some_and(|theirs| theirs.is_capturing() != Ok(false))
}
