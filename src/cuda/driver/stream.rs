//! Streams, and the fills and copies that are queued on them.

use core::ffi::c_void;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::{self, CUevent_wait_flags as Wait};

use super::error::{Result, check, completion};
use super::library::{self, STREAM_ID, call};
use super::{Address, Context, Event, bridge};
use crate::Device;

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
        bridge::sweep();
        Ok(Self { stream: StreamRef { raw, context, alive: PhantomData }, lent: OnceLock::new() })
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
            return bridge::adopt(lent, Self { stream, lent: OnceLock::new() });
        }
        // SAFETY: nothing borrows the handle any more. Work that is queued still runs.
        let _ = stream.context.run(|| unsafe { call!(cuStreamDestroy_v2(stream.raw)) });
    }
}

/// A stream that is alive for `'a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamRef<'a> {
    raw: sys::CUstream,
    context: Context,
    alive: PhantomData<&'a ()>,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for StreamRef<'_> {}
// SAFETY: as above.
unsafe impl Sync for StreamRef<'_> {}

impl StreamRef<'_> {
    /// Borrows a `CUstream`.
    ///
    /// # Safety
    ///
    /// `handle` is a stream that is not destroyed while the result is in use.
    #[inline]
    pub unsafe fn new(context: Context, handle: *mut c_void) -> Self {
        Self { raw: handle.cast(), context, alive: PhantomData }
    }

    /// The device's legacy default stream.
    pub fn legacy(context: Context) -> Self {
        Self { raw: ptr::null_mut(), context, alive: PhantomData }
    }

    /// The `CUstream`.
    #[inline]
    pub fn handle(self) -> *mut c_void {
        self.raw.cast()
    }

    #[inline]
    pub(super) fn raw(self) -> sys::CUstream {
        self.raw
    }

    /// The context in which calls on the stream are made.
    #[inline]
    pub fn context(self) -> Context {
        self.context
    }

    /// The same stream, with its calls made in `context`.
    #[inline]
    pub fn in_context(self, context: Context) -> Self {
        Self { context, ..self }
    }

    /// Whether the handle is `CU_STREAM_PER_THREAD`, which names a different stream on each thread.
    #[inline]
    pub fn is_per_thread(self) -> bool {
        self.raw.addr() == 2
    }

    /// A number that no other stream will ever have, unlike the handle. Asking a stream that is
    /// capturing invalidates its capture.
    #[inline]
    pub fn id(self) -> Result<u64> {
        let (ask, mut id) = (library::load()?.stream_id, 0);
        // SAFETY: the stream is alive, and `id` is writable.
        self.context.run(|| check(STREAM_ID, unsafe { ask(self.raw, &mut id) }))?;
        Ok(id)
    }

    /// Whether the stream was made in the context that it is said to be of. Not for a stream that
    /// is capturing.
    pub fn belongs(self) -> Result<bool> {
        let mut owner = ptr::null_mut();
        // SAFETY: the stream is alive, and `owner` is writable.
        self.context.run(|| unsafe { call!(cuStreamGetCtx(self.raw, &mut owner)) })?;
        Ok(owner == self.context.raw())
    }

    /// Blocks the host until the work queued so far is done.
    pub fn synchronize(self) -> Result<()> {
        // SAFETY: the stream is alive.
        self.context.run_relaxed(|| unsafe { call!(cuStreamSynchronize(self.raw)) })
    }

    /// As [`synchronize`](Self::synchronize), but even a failure leaves no work to run later.
    pub fn finish(self) -> Result<()> {
        self.synchronize().inspect_err(|_| {
            // A capture's work never runs, since the attempt has broken it.
            if self.is_capturing() != Ok(true) {
                let _ = self.context.synchronize();
            }
        })
    }

    /// Whether the work queued so far is done. Not for a stream that is capturing.
    pub fn is_idle(self) -> Result<bool> {
        // SAFETY: the stream is alive.
        self.context.run_relaxed(|| completion(unsafe { call!(cuStreamQuery(self.raw)) }))
    }

    /// Orders later work after what `event` stands for now. The event may be of any device.
    pub fn wait(self, event: &Event) -> Result<()> {
        let flags = Wait::CU_EVENT_WAIT_DEFAULT as u32;
        // SAFETY: the stream and the event are alive.
        self.context.run(|| unsafe { call!(cuStreamWaitEvent(self.raw, event.raw(), flags)) })
    }

    /// As [`wait`](Self::wait), for an event that other code records. If that was in a capture, this
    /// fails and invalidates the capture, where a plain wait would make this stream join it.
    pub fn wait_outside_capture(self, event: &Event) -> Result<()> {
        if event.is_complete()? { Ok(()) } else { self.wait(event) }
    }

    /// Orders later work after the work queued so far on `other`, which may be of any device.
    pub fn wait_for(self, other: StreamRef<'_>) -> Result<()> {
        let event = Event::new(other.context)?;
        event.record(other)?;
        self.wait(&event)
    }

    /// Queues the setting of `len` bytes from `to` to `byte`.
    ///
    /// # Safety
    ///
    /// The bytes are device memory, and the caller's to write until the work is done.
    pub unsafe fn fill(self, to: Address, len: usize, byte: u8) -> Result<()> {
        // SAFETY: the caller's contract.
        self.context.run(|| unsafe { call!(cuMemsetD8Async(to.0, byte, len, self.raw)) })
    }

    /// Queues a copy of `len` bytes.
    ///
    /// # Safety
    ///
    /// At least one side is on a GPU, and the ranges do not overlap. Until the work is done, the
    /// source is the caller's to read and the destination the caller's to write.
    pub unsafe fn copy(
        self,
        (source, from): (Device, NonNull<u8>),
        (destination, to): (Device, NonNull<u8>),
        len: usize,
    ) -> Result<()> {
        let (from_device, to_device) = (Address::of(from).0, Address::of(to).0);
        // SAFETY: the caller's contract.
        self.context.run(|| unsafe {
            match (source, destination) {
                (Device::Host, _) => {
                    call!(cuMemcpyHtoDAsync_v2(to_device, from.as_ptr().cast(), len, self.raw))
                }
                (_, Device::Host) => {
                    call!(cuMemcpyDtoHAsync_v2(to.as_ptr().cast(), from_device, len, self.raw))
                }
                // Unlike the plain copy, this one needs no peer access to mapped memory.
                (Device::Cuda(giver), Device::Cuda(taker)) if giver != taker => {
                    let (giver, taker) = (Context::open(giver)?.raw(), Context::open(taker)?.raw());
                    call!(cuMemcpyPeerAsync(to_device, taker, from_device, giver, len, self.raw))
                }
                _ => call!(cuMemcpyDtoDAsync_v2(to_device, from_device, len, self.raw)),
            }
        })
    }
}
