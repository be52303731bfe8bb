//! Blocks that are known by pointer alone, for C and for frameworks' hooks.

use core::ffi::c_void;
use core::ptr;

use super::Pool;
use super::tuning::UNIT;
use super::uses::Ordering;
use crate::profile;
use crate::storage::{Error, Stream};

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
        if size == 0 {
            return Ok(ptr::null_mut());
        }
        // SAFETY: the caller's contract.
        let (home, shared) = (unsafe { Stream::from_raw(stream) }, &*self.0);
        let rounded = size.checked_next_multiple_of(UNIT).unwrap_or(usize::MAX);
        let id = shared.allocate(rounded, size, &home, |state, id| {
            state.raw.insert(state.pieces[id].start, Raw { id, size, home: home.clone() });
        })?;
        let address = shared.tickets.get(id).address() as usize;
        if profile::is_on() {
            let (device, reserved) = (shared.context.device(), || Some(self.stats().resident));
            profile::report_alloc(device, stream.addr() as u64, address, size, reserved);
        }
        Ok(ptr::without_provenance_mut(address))
    }

    /// Frees a block from [`allocate_raw`](Self::allocate_raw), for reuse after the work queued so far
    /// on its stream and on those given to [`record_stream`](Self::record_stream). Null is ignored,
    /// and any other pointer that is not a live block is an error.
    ///
    /// # Safety
    ///
    /// No work that is queued later uses the block.
    pub unsafe fn free_raw(&self, pointer: *mut u8) -> Result<(), Error> {
        if pointer.is_null() {
            return Ok(());
        }
        let (shared, address) = (&*self.0, pointer.addr());
        let mut state = shared.lock()?;
        let raw = state.raw.remove(&(address as u64)).ok_or(Error::UnknownPointer(address))?;
        if profile::is_on() {
            // Before the address can be given out again, and with no lock held.
            let reserved = state.backing.reserved;
            drop(state);
            profile::report_free(shared.context.device(), address, raw.size, || Some(reserved));
            state = shared.lock()?;
        }
        let ticket = shared.tickets.get(raw.id);
        if shared.queue(&raw.home).is_some() && !ticket.is_tracked() {
            let mark = state.order.mark(ticket.lane());
            state.release(raw.id, mark);
        } else {
            shared.free_tracked(&mut state, raw.id, &raw.home);
        }
        Ok(())
    }

    /// Delays the reuse of a block from [`allocate_raw`](Self::allocate_raw) until the work that
    /// `stream` has at the time of the free is done. As in PyTorch, it orders nothing else: the caller
    /// makes `stream` wait for the block's contents.
    ///
    /// # Safety
    ///
    /// `stream` is null or a stream, which is not destroyed until the block has been freed.
    pub unsafe fn record_stream(&self, pointer: *mut u8, stream: *mut c_void) -> Result<(), Error> {
        if pointer.is_null() {
            return Ok(());
        }
        let (mut state, address) = (self.0.lock()?, pointer.addr());
        let id = state.raw.get(&(address as u64)).ok_or(Error::UnknownPointer(address))?.id;
        // SAFETY: the caller's contract.
        let stream = unsafe { Stream::from_raw(stream) };
        self.0.add_use(&mut state, id, &stream, Ordering::Callers).map(drop)
    }

    /// Whether `pointer` is a live block from [`allocate_raw`](Self::allocate_raw).
    pub(super) fn owns(&self, pointer: *const u8) -> bool {
        let address = pointer.addr() as u64;
        self.0.range.as_ref().is_none_or(|range| range.contains(&address))
            && self.0.lock().is_ok_and(|state| state.raw.contains_key(&address))
    }
}

/// A block that will be freed by pointer.
#[derive(Debug)]
pub struct Raw {
    id: super::tickets::PieceId,
    /// As asked for.
    size: usize,
    home: Stream,
}
