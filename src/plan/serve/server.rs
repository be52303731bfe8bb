//! The allocator of a run that is replayed.

use core::alloc::Layout;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::cursor::Cursor;
use super::region::Region;
use super::replay::Schedule;
use super::run::{Lane, Runner, Visit};
use crate::storage::allocator::forward;
use crate::storage::lock::Mutex;
use crate::storage::{Allocator, Block, Error, Stream};

pub struct Server {
    /// At least as large and as aligned as the schedule needs.
    region: Arc<Region>,
    schedule: Arc<Schedule>,
    /// Where each worker left off.
    paused: Mutex<BTreeMap<Lane, Cursor>>,
}

impl Server {
    pub fn new(region: Arc<Region>, schedule: Arc<Schedule>) -> Self {
        let layout = region.layout();
        assert!(
            schedule.size == 0
                || layout.size() >= schedule.size && layout.align() >= schedule.align
        );
        Self { region, schedule, paused: Mutex::new(BTreeMap::new()) }
    }

    /// The planned block, unless the request deviates, its slot is held, or this thread is not in the
    /// run: a storage calls its allocator for a copy or a resize, wherever and whenever that happens.
    fn serve(&self, layout: Layout, stream: &Stream) -> Result<Option<Block>, Error> {
        let requests = &self.schedule.requests;
        let Some(Some(offset)) = Visit::with(self, |visit| visit.cursor.advance(requests, layout))
        else {
            return Ok(None);
        };
        let claimed = self.region.claim(&(offset..offset + layout.size()), stream)?;
        Visit::with(self, |visit| match claimed {
            true => visit.cursor.stats.served += 1,
            false => visit.cursor.stats.blocked += 1,
        });
        Ok(claimed.then(|| Block::new(self.region.address(offset), layout)))
    }
}

impl Runner for Server {
    fn enter(&self, lane: Lane) -> Cursor {
        let resumed = self.paused.with(|paused| paused.get(&lane).map(Cursor::resume));
        let start = || Cursor::new(self.schedule.lanes.get(&lane).cloned().unwrap_or_default());
        resumed.unwrap_or_else(start)
    }

    fn leave(&self, visit: Visit) {
        self.schedule.stats.with(|stats| stats.add(visit.cursor.stats));
        if visit.lane != Lane::Main {
            self.paused.with(|paused| paused.insert(visit.lane, visit.cursor));
        }
    }
}

// SAFETY: a block in the region is a slot that was claimed for it, with the layout that the slot was
// planned for. Any other is the inner allocator's.
unsafe impl Allocator for Server {
    forward!(self => self.region.allocator(); device, fill, copy, synchronize, trim, usage);

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        let planned = self.serve(layout, stream)?;
        planned.map_or_else(|| self.region.allocator().allocate(layout, stream), Ok)
    }

    fn allocate_zeroed(&self, layout: Layout, stream: &Stream) -> Result<Block, Error> {
        let Some(block) = self.serve(layout, stream)? else {
            return self.region.allocator().allocate_zeroed(layout, stream);
        };
        // SAFETY: the block is new, and nobody else has it.
        unsafe {
            if let Err(error) = self.fill(block.start(), block.size(), 0, stream) {
                self.deallocate(block, stream);
                return Err(error);
            }
        }
        Ok(block)
    }

    unsafe fn deallocate(&self, block: Block, stream: &Stream) {
        match self.region.slot_of(&block) {
            Some(slot) => self.region.release(&slot),
            // SAFETY: the caller's contract.
            None => unsafe { self.region.allocator().deallocate(block, stream) },
        }
    }

    unsafe fn record_use(&self, block: &Block, stream: &Stream) -> Result<(), Error> {
        match self.region.slot_of(block) {
            Some(slot) => self.region.record_use(&slot, stream),
            // SAFETY: the caller's contract.
            None => unsafe { self.region.allocator().record_use(block, stream) },
        }
    }
}
