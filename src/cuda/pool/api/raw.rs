//! Blocks by pointer, for programs that keep their streams alive until the free.
//!
//! They are the blocks of `pointers`, with two more promises that need a call on the stream: a block that
//! is freed in a capture stays the graph's, and a stream may be destroyed with its work pending.

use core::ffi::c_void;

use super::pointers::Captures;
use super::{Pool, Shared};
use crate::cuda::driver::StreamRef;
use crate::cuda::pool::cache::BlockId;
use crate::storage::Error;

/// Whether `stream` can be destroyed, and its handle given to another. The default streams' are 0 to 2.
fn is_mortal(stream: StreamRef<'_>) -> bool {
    stream.handle().addr() > 2
}

impl Pool {
    /// Takes `size` bytes, aligned to 512, for work queued on the `CUstream` from now on. Size 0
    /// gives null.
    ///
    /// ```
    /// # #[cfg(not(target_os = "linux"))] return Ok(());
    /// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
    /// let pool = tensalloc::cuda::Pool::new(0)?;
    /// // SAFETY: null is the default stream, and no work uses the block after its free.
    /// unsafe {
    ///     let block = pool.allocate_raw(1000, std::ptr::null_mut())?;
    ///     assert_eq!(pool.stats().live, 1024);
    ///     pool.free_raw(block)?;
    /// }
    /// # Ok::<(), tensalloc::storage::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// `stream` is null or a stream, which is not destroyed until the block has been freed.
    pub unsafe fn allocate_raw(&self, size: usize, stream: *mut c_void) -> Result<*mut u8, Error> {
        // SAFETY: the caller's contract.
        unsafe {
            let home = StreamRef::new(self.0.context, stream);
            if size > 0 && is_mortal(home) && !home.is_capturing()? {
                self.0.handle_reuse.note_allocation(home)?;
            }
            self.allocate_pointer(size, stream, Captures::Unannounced)
        }
    }

    /// Frees a block from [`allocate_raw`](Self::allocate_raw). Null is ignored, and any other pointer
    /// that is not a live block is an error.
    ///
    /// The rule is PyTorch's. The block's own stream reuses it once the work queued so far on the streams
    /// given to [`record_stream`](Self::record_stream) is done. Other streams get it only after a
    /// [`trim`](Self::trim) or a shortage has waited for the whole device.
    ///
    /// # Safety
    ///
    /// No work that is queued later uses the block. Before its own stream is given more work, that stream
    /// follows each other that has used the block and was not recorded.
    pub unsafe fn free_raw(&self, pointer: *mut u8) -> Result<(), Error> {
        if pointer.is_null() {
            return Ok(());
        }
        let (shared, id, header) = self.0.live_block(pointer)?;
        let handle = header.home().expect("it is known by pointer").handle();
        // SAFETY: the caller's contract, and that of `allocate_raw`.
        unsafe {
            let home = StreamRef::new(shared.context, handle);
            let note = || match !handle.is_null() && home.is_capturing()? {
                true => shared.keep_for_graph(id, home),
                false if is_mortal(home) => Ok(shared.handle_reuse.note_free(home)?),
                false => Ok(()),
            };
            note().or_else(|_| shared.record_unknown(id))?;
            self.free_pointer(pointer)
        }
    }

    /// Delays the reuse of a block from [`allocate_raw`](Self::allocate_raw) until the work that
    /// `stream` has at the time of the free is done. As in PyTorch, it orders nothing else: the caller
    /// makes `stream` wait for the block's contents.
    ///
    /// As with `cudaMalloc`, a block that a graph only reads must outlive the graph, unless it is recorded
    /// during the capture. A graph's blocks serve again after it is gone, and a trim or a shortage.
    ///
    /// Null does not say whose default stream it is, so it stands for that of this GPU, of the current
    /// one, and of each that has a [global](Self::global) pool.
    ///
    /// # Safety
    ///
    /// `stream` is null or a stream, which is not destroyed until the block has been freed.
    pub unsafe fn record_stream(&self, pointer: *mut u8, stream: *mut c_void) -> Result<(), Error> {
        if pointer.is_null() {
            return Ok(());
        }
        let (shared, id, _) = self.0.live_block(pointer)?;
        // SAFETY: the caller's contract.
        unsafe { shared.record_by_pointer(id, stream, None) }
    }
}

impl Shared {
    /// Prepares to free a block while its own stream, `home`, is capturing.
    ///
    /// # Safety
    ///
    /// `home` is not destroyed until the block has been freed.
    unsafe fn keep_for_graph(&self, id: BlockId, home: StreamRef<'_>) -> Result<(), Error> {
        // SAFETY: the caller's contract.
        unsafe { self.record_by_pointer(id, home.handle(), None) }?;
        // An older block may have work from before the capture. No event can be recorded behind that work
        // now, so a new stream that gets the handle could not follow it.
        let made_on = self.headers.get(id).timeline();
        let is_older = !self.lock()?.placer.timelines()[made_on].is_graph();
        if is_older && is_mortal(home) { self.record_unknown(id) } else { Ok(()) }
    }
}
