//! Pinned elements for cudarc's copies.

use core::cell::Cell;
use core::marker::PhantomData;
use core::{fmt, mem};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};

use super::allocator::Pinned;
use super::pool::PinnedPool;
use crate::Storage;
use crate::cuda::driver::{Context, Event, Result, StreamRef, is_forked, unless_forked};
use crate::cuda::order::{MarkedUses, lending, no_stream, of_cudarc};
use crate::storage::Error;

/// Nothing here leaves its state broken by a panic. A forked child must not get this far.
fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Elements in a [`PinnedPool`], which cudarc copies to and from without blocking the host.
///
/// The host waits for those copies only when it asks for the elements. Dropping the buffer never
/// waits: the pool keeps the memory until they are complete.
///
/// ```
/// # #[cfg(not(target_os = "linux"))] return Ok(());
/// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
/// use tensalloc::cuda::{PinnedBuffer, PinnedPool};
///
/// let stream = cudarc::driver::CudaContext::new(0)?.new_stream()?;
/// let mut batch = PinnedBuffer::<f32>::zeroed(&PinnedPool::new(0)?, 1 << 20)?;
/// batch.as_cells()?.iter().for_each(|element| element.set(1.0));
/// let on_device = stream.clone_htod(&batch)?;
/// stream.memcpy_dtoh(&on_device, &mut batch)?;
/// assert_eq!(batch.to_vec()?[0], 1.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// A copy that is captured in a graph keeps the memory for the graph's life. Nothing here sees the
/// launches, so a safe access that one could race with is refused until the driver has released the
/// graph: wait for the launch, and use [`as_slice_unchecked`](Self::as_slice_unchecked) or
/// [`as_mut_slice_unchecked`](Self::as_mut_slice_unchecked).
pub struct PinnedBuffer<T> {
    /// The only reference.
    storage: Storage,
    context: Context,
    copies: Mutex<MarkedUses>,
    /// Whether a copy into the elements has been captured.
    graph_writes: bool,
    /// Why the last copy into the elements did not run, until the host has been told.
    missed: Mutex<Option<Error>>,
    element: PhantomData<T>,
}

impl<T: Pod> PinnedBuffer<T> {
    /// `len` zeros.
    pub fn zeroed(pool: &PinnedPool, len: usize) -> Result<Self, Error> {
        Self::generate(pool, len, |_| T::zeroed())
    }

    /// A copy of `elements`.
    pub fn from_slice(pool: &PinnedPool, elements: &[T]) -> Result<Self, Error> {
        Self::generate(pool, elements.len(), |index| elements[index])
    }

    fn generate(
        pool: &PinnedPool,
        len: usize,
        element: impl FnMut(usize) -> T,
    ) -> Result<Self, Error> {
        // On no stream, so that a busy default stream does not hold up the block's reuse.
        let builder = Storage::builder().allocator(pool.shared().clone()).stream(no_stream());
        let storage = builder.generate(len, element)?;
        let (copies, graph_writes, missed, element) = Default::default();
        Ok(Self {
            storage,
            context: pool.shared().context(),
            copies,
            graph_writes,
            missed,
            element,
        })
    }

    /// How many elements there are.
    pub fn len(&self) -> usize {
        self.storage.len() / size_of::<T>()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.storage.is_empty()
    }

    /// A copy of the elements, once a copy into them is complete.
    pub fn to_vec(&self) -> Result<Vec<T>, Error> {
        if self.graph_writes && self.is_captured()? {
            return Err(Error::Unsupported("a safe read of memory that a graph writes"));
        }
        // SAFETY: no graph writes the elements, capturing a write needs `&mut self`, and no device
        // gets the slice.
        Ok(unsafe { self.as_slice_unchecked() }?.to_vec())
    }

    /// The elements, to read and write in place, once every copy of them is complete.
    ///
    /// They are cells because cudarc cannot copy those, and so nothing untracked can:
    ///
    /// ```compile_fail,E0277
    /// # fn f(stream: std::sync::Arc<cudarc::driver::CudaStream>, mut batch: tensalloc::cuda::PinnedBuffer<u8>) {
    /// stream.clone_htod(batch.as_cells().unwrap());
    /// # }
    /// ```
    ///
    /// Nor can the buffer be copied meanwhile:
    ///
    /// ```compile_fail,E0502
    /// # fn f(stream: std::sync::Arc<cudarc::driver::CudaStream>, mut batch: tensalloc::cuda::PinnedBuffer<u8>) {
    /// let cells = batch.as_cells().unwrap();
    /// stream.clone_htod(&batch);
    /// cells[0].set(1);
    /// # }
    /// ```
    pub fn as_cells(&mut self) -> Result<&[Cell<T>], Error> {
        if self.is_captured()? {
            return Err(Error::Unsupported("a safe write to memory that a graph uses"));
        }
        self.graph_writes = false;
        // SAFETY: no graph uses the elements, capturing a use borrows `self`, and shared cells never
        // become a plain slice again.
        Ok(Cell::from_mut(unsafe { self.as_mut_slice_unchecked() }?).as_slice_of_cells())
    }

    /// The elements, once a copy into them is complete.
    ///
    /// # Safety
    ///
    /// - A device's copy of the slice is complete before the borrow ends. cudarc's is not when its call
    ///   returns: give it the buffer instead.
    /// - No launch of a graph that writes the buffer is pending while the slice lives.
    ///
    /// ```compile_fail,E0133
    /// # fn f(batch: tensalloc::cuda::PinnedBuffer<u8>) {
    /// batch.as_slice_unchecked();
    /// # }
    /// ```
    pub unsafe fn as_slice_unchecked(&self) -> Result<&[T], Error> {
        self.report_missed()?;
        locked(&self.copies).settle_write(Event::synchronize)?;
        self.storage.as_slice()
    }

    /// The elements, once every copy of them is complete.
    ///
    /// # Safety
    ///
    /// - A device's copy to or from the slice is complete before the slice is used again, and before the
    ///   borrow ends. cudarc's is not when its call returns: give it the buffer instead.
    /// - No launch of a graph that uses the buffer is pending while the slice lives.
    ///
    /// ```compile_fail,E0133
    /// # fn f(mut batch: tensalloc::cuda::PinnedBuffer<u8>) {
    /// batch.as_mut_slice_unchecked();
    /// # }
    /// ```
    pub unsafe fn as_mut_slice_unchecked(&mut self) -> Result<&mut [T], Error> {
        self.report_missed()?;
        self.copies_mut().settle(Event::synchronize)?;
        self.storage.as_mut_slice()
    }

    fn is_captured(&self) -> Result<bool, Error> {
        unless_forked()?;
        // SAFETY: a pinned pool made the block.
        let uses = self.storage.block().map(|block| unsafe { Pinned::uses(block) });
        Ok(uses.is_some_and(|mut uses| uses.is_captured()))
    }

    fn report_missed(&self) -> Result<(), Error> {
        unless_forked()?;
        locked(&self.missed).take().map_or(Ok(()), Err)
    }

    fn copies_mut(&mut self) -> &mut MarkedUses {
        self.copies.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    /// `stream`, unless there is nothing to track on it: no bytes, or a capture.
    fn tracked<'a>(&self, stream: &'a CudaStream) -> Result<Option<StreamRef<'a>>, Error> {
        unless_forked()?;
        let Some(block) = self.storage.block() else {
            return Ok(None);
        };
        let stream = of_cudarc(stream, self.context)?;
        // SAFETY: a pinned pool made the block.
        let capturing = unsafe { Pinned::uses(block) }.hold_for_capture(stream)?;
        Ok((!capturing).then_some(stream))
    }

    fn read<'a>(&'a self, stream: &'a CudaStream) -> Result<SyncOnDrop<'a>, Error> {
        let Some(stream) = self.tracked(stream)? else {
            locked(&self.copies).settle_write(Event::synchronize)?;
            return Ok(SyncOnDrop::Sync(None));
        };
        let marker = locked(&self.copies).read(stream, || Result::<(), Error>::Ok(()))?;
        // SAFETY: whatever removes a marker needs `&mut self`.
        Ok(unsafe { &*marker }.guard(stream))
    }

    /// cudarc takes a refusal for a copy of nothing, which succeeds, so the reason is kept for the host.
    fn write<'a>(&'a mut self, stream: &'a CudaStream) -> Result<SyncOnDrop<'a>, SyncOnDrop<'a>> {
        let tracked = self.tracked(stream);
        self.graph_writes |= matches!(tracked, Ok(None));
        let copies = self.copies.get_mut().unwrap_or_else(PoisonError::into_inner);
        let guard = tracked.and_then(|tracked| match tracked {
            Some(stream) => Ok(copies.write(stream, || Result::<(), Error>::Ok(()))?.guard(stream)),
            None => Ok(copies.settle(Event::synchronize).map(|()| SyncOnDrop::Sync(None))?),
        });
        let missed = self.missed.get_mut().unwrap_or_else(PoisonError::into_inner);
        *missed = None;
        guard.map_err(|error| lending::refuse(stream, self.context, missed.insert(error)))
    }
}

/// A copy that cannot be tracked gets no elements, and cudarc's next call on the context fails. If
/// the copy was into the buffer, so does the next request for its elements.
impl<T: Pod> HostSlice<T> for PinnedBuffer<T> {
    fn len(&self) -> usize {
        self.len()
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        let tracked = self.read(stream).and_then(|guard| Ok((self.storage.as_slice()?, guard)));
        tracked.unwrap_or_else(|error| (&[], lending::refuse(stream, self.context, &error)))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        let elements = self.storage.as_mut_slice().map(core::ptr::from_mut::<[T]>);
        let elements = elements.map_err(|error| lending::refuse(stream, self.context, &error));
        match elements.and_then(|elements| Ok((elements, self.write(stream)?))) {
            // SAFETY: the elements lie outside `self`, which is borrowed for as long.
            Ok((elements, guard)) => (unsafe { &mut *elements }, guard),
            Err(refusal) => (&mut [], refusal),
        }
    }
}

impl<T> Drop for PinnedBuffer<T> {
    fn drop(&mut self) {
        let copies = mem::take(self.copies.get_mut().unwrap_or_else(PoisonError::into_inner));
        if let Some(block) = self.storage.block().filter(|_| !is_forked()) {
            // SAFETY: a pinned pool made the block.
            let mut uses = unsafe { Pinned::uses(block) };
            copies.into_markers().for_each(|marker| uses.add_marker(marker));
        }
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedBuffer").field("storage", &self.storage).finish_non_exhaustive()
    }
}
