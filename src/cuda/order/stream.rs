//! A stream that a pool keeps alive.

use core::any::Any;
use core::mem::ManuallyDrop;
use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::capture_gate::CaptureGate;
use super::sync_point::TimelineId;
use crate::cuda::driver::{self, Context, Latch, OwnedStream, StreamRef};
use crate::storage::Stream;

/// What keeps the stream alive.
#[derive(Debug)]
pub enum StreamOwner {
    Legacy(Context),
    Owned(OwnedStream),
    Adopted(Context, ManuallyDrop<Arc<CudaStream>>),
}

impl Drop for StreamOwner {
    fn drop(&mut self) {
        // cudarc would change the current context, and would call the driver in a forked child.
        if let Self::Adopted(context, stream) = self
            && let Ok(_entered) = context.enter()
        {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(stream) };
        }
    }
}

impl StreamOwner {
    pub fn stream(&self) -> StreamRef<'_> {
        match self {
            Self::Legacy(context) => StreamRef::legacy(*context),
            Self::Owned(stream) => stream.as_ref(),
            // SAFETY: the stream lives as long as `self` holds it.
            Self::Adopted(context, stream) => unsafe {
                StreamRef::new(*context, stream.cu_stream().cast())
            },
        }
    }
}

/// What the stream's timeline and its handle share. It outlives the handle until its work is complete.
#[derive(Debug)]
pub struct StreamState {
    timeline: TimelineId,
    gate: CaptureGate,
    owner: StreamOwner,
    abandoned: Latch,
}

impl StreamState {
    pub(super) fn new(owner: StreamOwner, timeline: TimelineId) -> Self {
        let (gate, abandoned) = Default::default();
        Self { timeline, gate, owner, abandoned }
    }

    #[inline]
    pub fn timeline(&self) -> TimelineId {
        self.timeline
    }

    pub fn stream(&self) -> StreamRef<'_> {
        self.owner.stream()
    }

    pub fn gate(&self) -> &CaptureGate {
        &self.gate
    }

    /// The stream, for cudarc's calls; `None` for the legacy stream.
    pub fn cudarc(&self) -> Option<driver::Result<&Arc<CudaStream>>> {
        match &self.owner {
            StreamOwner::Legacy(_) => None,
            StreamOwner::Owned(stream) => Some(stream.cudarc()),
            StreamOwner::Adopted(_, stream) => Some(Ok(stream)),
        }
    }

    /// Whether cudarc's calls can reach the stream without one of the pool's handles.
    pub fn is_lent(&self) -> bool {
        match &self.owner {
            StreamOwner::Legacy(_) => true,
            StreamOwner::Owned(stream) => stream.is_lent(),
            StreamOwner::Adopted(_, stream) => Arc::strong_count(stream) > 1,
        }
    }

    /// Whether calls must ask the driver about a capture. A call that races with a capture's start
    /// counts as before it: only a later use can be captured, and a fill or copy asks again under the gate.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.gate.is_capturing()
    }

    /// Whether the handle is gone, so that the stream will get no more blocks.
    pub fn is_abandoned(&self) -> bool {
        self.abandoned.is_set()
    }
}

/// What the [`Stream`] of a `PoolStream`, and so each of its storages, counts.
pub struct StreamHandle {
    state: Arc<StreamState>,
    /// What the pool keeps with the stream. Its type is the pool's own business.
    attachment: Box<dyn Any + Send + Sync>,
}

impl StreamHandle {
    pub fn new(state: Arc<StreamState>, attachment: impl Any + Send + Sync) -> Self {
        Self { state, attachment: Box::new(attachment) }
    }

    /// `None` unless `stream` is a pool's.
    #[inline]
    pub fn of(stream: &Stream) -> Option<&Self> {
        stream.downcast_ref()
    }

    #[inline]
    pub fn state(&self) -> &Arc<StreamState> {
        &self.state
    }

    #[inline]
    pub fn attachment<T: Any>(&self) -> Option<&T> {
        self.attachment.downcast_ref()
    }
}

impl Drop for StreamHandle {
    /// It makes no driver call, so it may run in a host callback.
    fn drop(&mut self) {
        // Whoever sees this, and then drains the stream's cache, finds every push.
        self.state.abandoned.set();
    }
}
