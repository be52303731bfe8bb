//! An event that follows cudarc's calls.

use core::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream, SyncOnDrop, sys};

use super::bridge::{Holder, named};
use super::error::Result;
use super::{Context, Event, StreamRef};

/// An event that cudarc records on one stream, behind each call that it is given a guard for.
pub struct Marker {
    context: Context,
    /// Ours, because cudarc records nothing on a stream whose context does not track events.
    stream: Arc<CudaStream>,
    event: ManuallyDrop<CudaEvent>,
}

impl Marker {
    /// A marker that is complete until a guard is dropped.
    pub fn new(stream: StreamRef<'_>) -> Result<Self> {
        let context = stream.context();
        let tracking = context.cudarc(Holder::Markers)?;
        // cudarc reports a lost record as this call's failure, so any failure is put back.
        let event = || tracking.new_event(None).inspect_err(|&e| tracking.record_err::<()>(Err(e)));
        cover_lost_records(context, &tracking)?;
        let event = context.run(|| named("cuEventCreate", event()))?;
        // SAFETY: only a guard uses the handle, and a guard borrows the stream.
        let stream = unsafe { tracking.wrap_borrowed_stream(stream.raw()) };
        Ok(Self { context, stream, event: ManuallyDrop::new(event) })
    }

    /// Whether this was made for the handle of `stream`, which may have named another stream then.
    pub fn has_handle_of(&self, stream: StreamRef<'_>) -> bool {
        (self.context, self.stream.cu_stream()) == (stream.context(), stream.raw())
    }

    /// Moves the marker behind the work that is on `stream` when the result is dropped.
    ///
    /// # Panics
    ///
    /// If the marker was made for another handle.
    pub fn guard<'a>(&'a self, stream: StreamRef<'a>) -> SyncOnDrop<'a> {
        assert!(self.has_handle_of(stream));
        SyncOnDrop::Record(Some((&self.event, &self.stream)))
    }

    /// Waits for the marked work, or asks about it, through `look`.
    pub fn with<T>(&self, look: impl FnOnce(&Event) -> Result<T>) -> Result<T> {
        cover_lost_records(self.context, self.event.context())?;
        let raw: sys::CUevent = self.event.cu_event();
        // SAFETY: the event is alive, and is not destroyed through this copy.
        look(&ManuallyDrop::new(unsafe { Event::from_raw(self.context, raw) }))
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        // cudarc would change the current context, and would call the driver in a forked child.
        if let Ok(_entered) = self.context.enter() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.event) };
        }
    }
}

/// A guard whose record fails leaves only an error in the context, and an event that is too early.
/// Waiting for the device makes every event late enough.
fn cover_lost_records(context: Context, tracking: &CudaContext) -> Result<()> {
    /// Held from taking the error until the wait is over, so that no thread trusts an event meanwhile.
    static COVERING: Mutex<()> = Mutex::new(());

    // First, so that neither a forked child nor a host callback takes the lock.
    let _entered = context.enter()?;
    let _covering = COVERING.lock().unwrap_or_else(PoisonError::into_inner);
    let lost = tracking.check_err();
    if lost.is_ok() {
        return Ok(());
    }
    context.synchronize().inspect_err(|_| tracking.record_err(lost))
}
