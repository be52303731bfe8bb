//! A stream that the pool keeps alive, with its cache.

use core::mem::ManuallyDrop;
use std::sync::{Arc, RwLock};
// Not `crate::sync`: a queue needs the driver, so no model has one.
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::CudaStream;

use super::cache::Cache;
use super::mark::LaneId;
use crate::cuda::driver::{self, Context, OwnedStream, StreamRef};

/// What keeps the stream alive.
#[derive(Debug)]
pub enum Keeper {
    Legacy(Context),
    Owned(OwnedStream),
    Adopted(Context, ManuallyDrop<Arc<CudaStream>>),
}

impl Drop for Keeper {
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

impl Keeper {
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

#[derive(Debug)]
pub struct Queue {
    pub cache: Cache,
    pub lane: LaneId,
    /// Written to begin a capture, and read by a call that must not be captured.
    pub gate: RwLock<()>,
    keeper: Keeper,
    capturing: AtomicBool,
    abandoned: AtomicBool,
}

impl Queue {
    pub fn new(keeper: Keeper, lane: LaneId) -> Self {
        let (gate, capturing, abandoned) = Default::default();
        Self { cache: Cache::default(), lane, gate, keeper, capturing, abandoned }
    }

    pub fn stream(&self) -> StreamRef<'_> {
        self.keeper.stream()
    }

    /// The stream, for cudarc's calls; `None` for the legacy stream.
    pub fn cudarc(&self) -> Option<driver::Result<&Arc<CudaStream>>> {
        match &self.keeper {
            Keeper::Legacy(_) => None,
            Keeper::Owned(stream) => Some(stream.cudarc()),
            Keeper::Adopted(_, stream) => Some(Ok(stream)),
        }
    }

    /// Whether cudarc's calls can reach the stream without one of the pool's handles.
    pub fn is_lent(&self) -> bool {
        match &self.keeper {
            Keeper::Legacy(_) => true,
            Keeper::Owned(stream) => stream.is_lent(),
            Keeper::Adopted(_, stream) => Arc::strong_count(stream) > 1,
        }
    }

    /// Whether calls must ask the driver about a capture. A call that races with a capture's start
    /// counts as before it: only a later use can be captured, and a fill or copy asks again under the gate.
    #[inline]
    pub fn is_capturing(&self) -> bool {
        self.capturing.load(Ordering::Relaxed)
    }

    /// Call it under the device's lock.
    pub fn set_capturing(&self, capturing: bool) {
        self.capturing.store(capturing, Ordering::Relaxed);
    }

    /// Notes that the last handle is gone. It makes no driver call, so it may run in a host callback.
    pub fn abandon(&self) {
        // Unmodelled Release: a queue needs the driver. It pairs with `is_abandoned`, after which a
        // drain finds every push.
        self.abandoned.store(true, Ordering::Release);
    }

    pub fn is_abandoned(&self) -> bool {
        // Unmodelled Acquire: a queue needs the driver.
        self.abandoned.load(Ordering::Acquire)
    }
}
