//! Streams, and the fills and copies that are queued on them.

use core::ffi::c_void;
use core::marker::PhantomData;
use core::ptr::{self, NonNull};

use cudarc::driver::sys;

use super::error::{Result, check, completion};
use super::library::{self, STREAM_ID, call};
use super::{Address, Context};
use crate::Device;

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
