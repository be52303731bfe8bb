//! Blocks that are known by pointer alone, under PyTorch's rule about streams.
//!
//! PyTorch and CuPy reuse a freed block only on the stream that made it, and programs rely on that: they
//! read a block on other streams, which the allocator may never see, and just make its own stream wait.
//! So each stream's blocks have a timeline of their own, and reuse there is free. The memory serves another
//! stream, or is unmapped, only once all the work that the device had at the free is known to be complete.
//! Nothing here makes a stream wait, and a free never calls the block's own stream, which may be gone.
//!
//! The pool learns that the device's work is complete in two ways:
//!
//! - At a trim or a shortage, it allocates one byte from the driver and frees it, on each GPU that has
//!   access to the pool. Like `cudaFree`, that waits for the whole GPU, and unlike a synchronisation it
//!   leaves graph captures intact. A GPU with no byte to spare is synchronised instead, unless a
//!   capture may be under way.
//! - With PyTorch's `share_streams`, it records an event on the whole context before it grows, and
//!   polls that. This needs CUDA 12.5, and no other GPU with access.

use core::ffi::c_void;
use core::ptr;
use std::sync::Arc;
#[cfg(unix)]
use {core::ops::Range, std::os::fd::OwnedFd};

use super::{Books, Pool, Shared};
use crate::cuda::driver::{self, Context, StreamRef};
use crate::cuda::order::{HomeStream, Key, Legacy, TimelineId, global_contexts, is_legacy};
use crate::cuda::pool::cache::{BlockHeader, BlockId};
use crate::cuda::pool::placer::BlockRequest;
use crate::cuda::pool::policy::UNIT;
use crate::profile::{self, Call};
use crate::storage::{Error, Stream};

/// What a framework tells the pool about its captures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Captures {
    /// Nothing. Its freed memory changes streams only after a trim or a shortage.
    Unannounced,
    /// Each lies between [`Pool::announce_capture`] and [`Pool::announce_capture_end`]. Outside them, the
    /// pool may ask whether the device has caught up, and then gives freed memory to any stream.
    Announced,
}

/// How a live block that is known by pointer was asked for.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    /// Its size before rounding.
    pub size: usize,
    /// The `CUstream` that it was made on.
    pub stream: *mut c_void,
}

/// For frameworks' hooks.
#[doc(hidden)]
impl Pool {
    /// Takes `size` bytes, aligned to 512, for work queued on the `CUstream` from now on. Size 0 gives null.
    ///
    /// # Safety
    ///
    /// `stream` is null or a stream of this device.
    #[inline]
    pub unsafe fn allocate_pointer(
        &self,
        size: usize,
        stream: *mut c_void,
        captures: Captures,
    ) -> Result<*mut u8, Error> {
        if size == 0 {
            return Ok(ptr::null_mut());
        }
        driver::unless_forked()?;
        let shared = &*self.0;
        shared.regions.unless_paused()?;
        // SAFETY: the caller's contract.
        let user = unsafe { StreamRef::new(shared.context, stream) };
        let header = shared.take_by_pointer(size, user, captures)?;
        header.set_requested(size);
        let address = header.address() as usize;
        let reserved = || Some(self.stats().resident);
        let call = Call::alloc(shared.context.device(), stream.addr() as u64, address, size);
        profile::report_both(call, reserved);
        Ok(ptr::without_provenance_mut(address))
    }

    /// Frees a block from [`allocate_pointer`](Self::allocate_pointer). Any other pointer is an error.
    ///
    /// # Safety
    ///
    /// No work that is queued later uses the block. Its own stream follows every other that has used it,
    /// but for those that were recorded, which still exist.
    #[inline]
    pub unsafe fn free_pointer(&self, pointer: *mut u8) -> Result<(), Error> {
        driver::unless_forked()?;
        let address = pointer.addr();
        let unknown = || Error::UnknownPointer(address);
        let shared = self.0.holder(pointer).ok_or_else(unknown)?;
        let (id, header) =
            shared.directory.find(&shared.headers, address as u64).ok_or_else(unknown)?;
        let (requested @ 1.., Some(home)) = (header.take_requested(), header.home()) else {
            return Err(unknown());
        };
        // Before the address can be given out again.
        let reserved = || Some(self.stats().resident);
        profile::report_both(Call::free(shared.context.device(), address, requested), reserved);
        if header.is_tracked() {
            return shared.free_tracked(id);
        }
        shared.shared_caches.of(home).push(&shared.headers, id, header);
        Ok(())
    }

    /// Keeps a block from any reuse until the work that `stream` has at the free is done. Null is the
    /// legacy stream of the GPU `device`; if that is not known, it stands for that of each GPU in use.
    ///
    /// A stream that takes no event of the pool's, such as a green context's, is covered by the device's.
    ///
    /// # Safety
    ///
    /// `stream` is null or a stream, which is not destroyed until the block has been freed.
    pub unsafe fn record_pointer(
        &self,
        pointer: *mut u8,
        stream: *mut c_void,
        device: Option<u16>,
    ) -> Result<(), Error> {
        let (shared, id, _) = self.0.live_block(pointer)?;
        let device = device.map(Context::open).transpose()?;
        // SAFETY: the caller's contract.
        unsafe { shared.record_by_pointer(id, stream, device) }
            .or_else(|_| shared.record_unknown(id))
    }

    /// The request behind a live block from [`allocate_pointer`](Self::allocate_pointer).
    #[inline]
    pub fn request_of(&self, pointer: *const u8) -> Option<Request> {
        let (_, _, header) = self.0.find_live(pointer)?;
        Some(Request { size: header.requested(), stream: header.home()?.handle() })
    }

    /// For another process: the handle that holds the byte at `offset` in a live block, with the
    /// addresses that it is mapped at. `None` beyond the block's end.
    #[cfg(unix)]
    pub fn export(
        &self,
        pointer: *const u8,
        offset: usize,
    ) -> Result<Option<(Range<u64>, OwnedFd)>, Error> {
        let (shared, _, header) = self.0.live_block(pointer)?;
        if offset >= header.size() {
            return Ok(None);
        }
        let books = shared.lock()?;
        let found = books.placer.memory().handle_at(header.address() + offset as u64);
        let (start, handle) = found.ok_or(Error::Unsupported("sharing this GPU's memory"))?;
        Ok(Some((start..start + handle.size() as u64, handle.export()?)))
    }

    /// Says that a capture is about to begin on this device.
    pub fn announce_capture(&self) {
        let _ = self.0.lock().map(|mut books| books.placer.timelines_mut().announce_capture(true));
    }

    /// Says that an announced capture has ended.
    pub fn announce_capture_end(&self) {
        let _ = self.0.lock().map(|mut books| books.placer.timelines_mut().announce_capture(false));
    }
}

impl Shared {
    /// The live block at `pointer`, and this pool or the region of it that holds the block.
    #[inline(always)]
    fn find_live(&self, pointer: *const u8) -> Option<(&Self, BlockId, &BlockHeader)> {
        let holder = self.holder(pointer).filter(|_| !driver::is_forked())?;
        let (id, header) = holder.directory.find(&holder.headers, pointer.addr() as u64)?;
        (header.requested() != 0).then_some((holder, id, header))
    }

    /// [`find_live`](Self::find_live), with the reason for a failure.
    pub(super) fn live_block(
        &self,
        pointer: *const u8,
    ) -> Result<(&Self, BlockId, &BlockHeader), Error> {
        driver::unless_forked()?;
        self.find_live(pointer).ok_or(Error::UnknownPointer(pointer.addr()))
    }

    #[inline(always)]
    fn take_by_pointer(
        &self,
        asked: usize,
        stream: StreamRef<'_>,
        captures: Captures,
    ) -> Result<&BlockHeader, Error> {
        let size = asked.checked_next_multiple_of(UNIT).unwrap_or(usize::MAX);
        // The legacy stream cannot be captured.
        let id = if !is_legacy(stream.handle()) && stream.is_capturing()? {
            self.take_in_capture(size, asked, stream)?
        } else {
            let home = HomeStream::of(stream)?;
            match self.shared_caches.of(home).pop(&self.headers, size, Some(home)) {
                Some((_, header)) => return Ok(header),
                None => self.take_uncached(size, asked, stream, home, captures)?,
            }
        };
        Ok(self.headers.get(id))
    }

    #[inline(never)]
    fn take_uncached(
        &self,
        size: usize,
        asked: usize,
        stream: StreamRef<'_>,
        home: HomeStream,
        captures: Captures,
    ) -> Result<BlockId, Error> {
        // Captures are announced to a pool, and not to its regions.
        let may_ask_device = captures == Captures::Announced && self.parent.is_none();
        self.obtain(size, asked, |Books { placer, .. }, pressure| {
            let user = placer.resolve_by_key(Key::Pointers(home), stream)?;
            placer.allocate(user, BlockRequest { size, pressure, home: Some(home), may_ask_device })
        })
    }

    #[cold]
    fn take_in_capture(
        &self,
        size: usize,
        asked: usize,
        stream: StreamRef<'_>,
    ) -> Result<BlockId, Error> {
        let home = Some(HomeStream::of_handle(stream.handle()));
        self.obtain(size, asked, |Books { placer, uses }, pressure| {
            let user = placer.identify(stream)?;
            if !placer.timelines()[user.timeline].is_graph() {
                return Err(Error::Unsupported("allocating while the stream's capture ends"));
            }
            let id = placer
                .allocate(user, BlockRequest { size, pressure, home, may_ask_device: false })?;
            uses.track_maker(placer, id);
            Ok(id)
        })
    }

    #[inline(never)]
    fn free_tracked(&self, id: BlockId) -> Result<(), Error> {
        let Books { placer, uses } = &mut *self.lock()?;
        uses.free(placer, id, None);
        Ok(())
    }

    /// Adds `stream` to the block's users. See [`Pool::record_pointer`].
    ///
    /// # Safety
    ///
    /// As there.
    pub(super) unsafe fn record_by_pointer(
        &self,
        id: BlockId,
        stream: *mut c_void,
        device: Option<Context>,
    ) -> Result<(), Error> {
        let (header, named) = (self.headers.get(id), HomeStream::of_handle(stream));
        let add = |stream: Stream| {
            let Books { placer, uses } = &mut *self.lock()?;
            uses.add(placer, id, &stream, None).map(drop)
        };
        if named != HomeStream::LEGACY {
            // SAFETY: the caller's contract.
            let (driver, stream) =
                unsafe { (StreamRef::new(self.context, stream), Stream::from_raw(stream)) };
            let is_home = !header.is_tracked()
                && !driver.is_capturing()?
                && header.home() == Some(HomeStream::of(driver)?);
            return if is_home { Ok(()) } else { add(stream) };
        }
        if device.is_none_or(|it| it == self.context) && header.home() != Some(HomeStream::LEGACY) {
            add(Stream::DEFAULT)?;
        }
        let mut others = match device {
            Some(device) => vec![device],
            None => global_contexts().chain(self.context.other_current()?).collect(),
        };
        others.retain(|&other| other != self.context);
        others.into_iter().try_for_each(|other| add(Stream::new(Arc::new(Legacy(other)))))
    }

    /// Keeps the block from any reuse until the work that the device has at its free is done.
    pub(super) fn record_unknown(&self, id: BlockId) -> Result<(), Error> {
        let Books { placer, uses } = &mut *self.lock()?;
        uses.track_maker(placer, id);
        uses.track(placer, id, TimelineId::UNKNOWN, None);
        Ok(())
    }
}
