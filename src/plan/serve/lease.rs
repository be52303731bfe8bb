//! The buffers of a plan, as storages.

use core::alloc::Layout;
use core::fmt;
use std::sync::Arc;

use super::LeaseError;
use super::placed::{Claim, Placed};
use super::region::{Region, Slot};
use crate::Storage;
use crate::plan::planner::{Buffer, Plan, Problem};
use crate::storage::{Error, Stream, block};

/// One model's turn in an [`Arena`](super::Arena). It hands out each buffer of a plan by its index in
/// the problem, from any thread, and refuses one whose bytes a live storage has.
///
/// The storages have a fixed size, and their buffer's alignment.
///
/// ```
/// use std::sync::Arc;
/// use tensalloc::Tensalloc;
/// use tensalloc::plan::{Arena, Buffer, LeaseError, Problem};
///
/// let problem = Problem::new(vec![Buffer::new(0..1, 4096), Buffer::new(1..2, 4096)])?;
/// let plan = problem.greedy()?;
///
/// let mut arena = Arena::new(Arc::new(Tensalloc));
/// let lease = arena.lease(&problem, &plan)?;
/// let first = lease.zeroed(0)?;
/// assert!(matches!(lease.zeroed(1), Err(LeaseError::Occupied(1))));
///
/// drop(first);
/// assert_eq!(lease.zeroed(1)?.len(), 4096);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Lease<'a> {
    region: &'a Arc<Region>,
    buffers: &'a [Buffer],
    offsets: &'a [u64],
    stream: Stream,
}

impl<'a> Lease<'a> {
    /// The block that holds every buffer, so aligned.
    pub(super) fn layout(problem: &Problem, plan: &Plan) -> Result<Layout, LeaseError> {
        if problem.buffers().len() != plan.offsets().len() {
            return Err(LeaseError::WrongPlan);
        }
        let bytes = |count| usize::try_from(count).unwrap_or(usize::MAX);
        let mut align = 1;
        for (buffer, &offset) in problem.buffers().iter().zip(plan.offsets()) {
            let end = offset.saturating_add(buffer.size).saturating_add(buffer.padding);
            if buffer.size != 0 && (end > plan.total() || !offset.is_multiple_of(buffer.alignment))
            {
                return Err(LeaseError::WrongPlan);
            }
            align = block::layout(bytes(buffer.size), bytes(buffer.alignment))?.align().max(align);
        }
        Ok(block::layout(bytes(plan.total()), align)?)
    }

    /// `region` has at least the [`layout`](Self::layout).
    pub(super) fn new(region: &'a Arc<Region>, problem: &'a Problem, plan: &'a Plan) -> Self {
        let stream = region.home().clone();
        Self { region, buffers: problem.buffers(), offsets: plan.offsets(), stream }
    }

    /// The same lease, making its storages on `stream` rather than the arena's.
    #[must_use]
    pub fn on_stream(&self, stream: Stream) -> Self {
        Self { stream, ..*self }
    }

    /// Buffer `index`, set to zeros.
    pub fn zeroed(&self, index: usize) -> Result<Storage, LeaseError> {
        // SAFETY: it is filled before anyone sees it.
        let mut storage = unsafe { self.uninit(index) }?;
        storage.fill(0)?;
        Ok(storage)
    }

    /// Buffer `index`, with whatever was there.
    ///
    /// # Safety
    ///
    /// As for [`Builder::uninit`](crate::storage::Builder::uninit).
    pub unsafe fn uninit(&self, index: usize) -> Result<Storage, LeaseError> {
        let (buffer, slot) = self.find(index)?;
        let builder = Storage::builder().align(buffer.alignment as usize).fixed_size();
        if buffer.size == 0 {
            let builder = builder.allocator(self.region.allocator().clone());
            return Ok(builder.stream(self.stream.clone()).zeroed(0)?);
        }
        let claim = Claim::new(self.region, slot, &self.stream)?;
        // SAFETY: the caller's contract; and `layout` checked the slot's alignment.
        Ok(unsafe {
            claim.ok_or(LeaseError::Occupied(index))?.into_storage(buffer.size as usize, builder)
        }?)
    }

    /// Turns `storage` into buffer `index`, which [overwrites](Buffer::overwriting) it in place. That
    /// buffer's bytes keep their values, and the rest are given back. Needs the only reference.
    pub fn overwrite(&self, storage: &mut Storage, index: usize) -> Result<(), LeaseError> {
        let (buffer, slot) = self.find(index)?;
        if !storage.is_unique() {
            let others = storage.strong_count() - 1;
            return Err(Error::NotUnique { others, weak: storage.weak_count() }.into());
        }
        if buffer.size == 0 {
            *storage = self.zeroed(index)?;
            return Ok(());
        }
        let is_here = Placed::region_of(storage).is_some_and(|it| Arc::ptr_eq(&it, self.region));
        let start = self.region.address(slot.start).addr().get();
        let view = (start.checked_sub(storage.as_ptr().addr()).filter(|_| is_here))
            .and_then(|start| storage.view(start..start + buffer.size as usize).ok());
        *storage = view.ok_or(LeaseError::NotInside(index))?;
        // SAFETY: the storage is placed and was unique, and is now the start of the slot.
        unsafe { Placed::narrow(storage, &slot) };
        Ok(())
    }

    /// A buffer and its bytes, padding included. Those of one that has a size lie in the region.
    fn find(&self, index: usize) -> Result<(&Buffer, Slot), LeaseError> {
        let missing = LeaseError::NoSuchBuffer { index, buffers: self.buffers.len() };
        let buffer = self.buffers.get(index).ok_or(missing)?;
        let start = self.offsets[index] as usize;
        Ok((buffer, start..start.saturating_add((buffer.size + buffer.padding) as usize)))
    }
}

impl fmt::Debug for Lease<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease")
            .field("buffers", &self.buffers.len())
            .field("stream", &self.stream)
            .finish_non_exhaustive()
    }
}
