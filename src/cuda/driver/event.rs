//! Points in a stream's work, and waiting for them.

use core::ptr;

use cudarc::driver::sys::{self, CUevent_wait_flags as Wait};

use super::error::{Cause, Result, check, completion};
use super::library::{self, RECORD_CONTEXT, call};
use super::{Context, StreamRef};

/// An event without timing, which is five times cheaper to record. One that was never recorded is
/// complete.
#[derive(Debug)]
pub struct Event {
    raw: sys::CUevent,
    context: Context,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    /// An event for the streams of `context`.
    pub fn new(context: Context) -> Result<Self> {
        let (mut raw, flags) =
            (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: `raw` is writable.
        context.run(|| unsafe { call!(cuEventCreate(&mut raw, flags)) })?;
        Ok(Self { raw, context })
    }

    /// # Safety
    ///
    /// `raw` is an event of `context`, which dropping the result may destroy.
    pub(super) unsafe fn from_raw(context: Context, raw: sys::CUevent) -> Self {
        Self { raw, context }
    }

    /// The context whose streams can record it.
    pub fn context(&self) -> Context {
        self.context
    }

    /// Makes this stand for the work queued so far on `stream`, which is of the same device.
    #[inline]
    pub fn record(&self, stream: StreamRef<'_>) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        stream.context().run(|| unsafe { call!(cuEventRecord(self.raw, stream.raw())) })
    }

    /// Makes this stand for the work queued so far on every stream of its context. If one of them is
    /// capturing, this fails and invalidates the capture.
    pub fn record_context(&self) -> Result<()> {
        let record = library::usable()?.record_context.ok_or(Cause::NoSymbol(RECORD_CONTEXT))?;
        // SAFETY: the event and its context are alive.
        self.context.run(|| check(RECORD_CONTEXT, unsafe { record(self.context.raw(), self.raw) }))
    }

    /// Whether that work is done. Never ask an event that was recorded in a capture.
    #[inline]
    pub fn is_complete(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        self.context.run_relaxed(|| completion(unsafe { call!(cuEventQuery(self.raw)) }))
    }

    /// Blocks the host until that work is done.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        self.context.run_relaxed(|| unsafe { call!(cuEventSynchronize(self.raw)) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle again. Streams that wait on the event go on waiting.
        let _ = self.context.run(|| unsafe { call!(cuEventDestroy_v2(self.raw)) });
    }
}

impl StreamRef<'_> {
    /// Orders later work after what `event` stands for now. The event may be of any device.
    pub fn wait(self, event: &Event) -> Result<()> {
        let flags = Wait::CU_EVENT_WAIT_DEFAULT as u32;
        // SAFETY: the stream and the event are alive.
        self.context().run(|| unsafe { call!(cuStreamWaitEvent(self.raw(), event.raw, flags)) })
    }

    /// As [`wait`](Self::wait), for an event that other code records. If that was in a capture, this
    /// fails and invalidates the capture, where a plain wait would make this stream join it.
    pub fn wait_outside_capture(self, event: &Event) -> Result<()> {
        if event.is_complete()? { Ok(()) } else { self.wait(event) }
    }

    /// Orders later work after the work queued so far on `other`, which may be of any device.
    pub fn wait_for(self, other: StreamRef<'_>) -> Result<()> {
        let event = Event::new(other.context())?;
        event.record(other)?;
        self.wait(&event)
    }
}
