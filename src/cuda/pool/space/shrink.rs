//! Giving memory back to the driver.

use super::AddressSpace;
use crate::cuda::order::{SyncPoint, Timelines};
use crate::cuda::pool::blocks::{Block, Status};
use crate::cuda::pool::policy::Zone;

impl AddressSpace {
    /// Unmaps the addresses that moved memory has left, where their work is complete. It goes from the
    /// oldest on, and gives up after `most` that must stay.
    pub fn unmap_vacated(&mut self, timelines: &mut Timelines, most: usize) {
        let (mut polled, mut staying) = (Vec::new(), Vec::new());
        while staying.len() < most
            && let Some(id) = self.vacated.pop_front()
        {
            let Block { status: Status::Vacated(point), start, size, .. } = self.blocks[id] else {
                unreachable!("a vacated block is {:?}", self.blocks[id].status);
            };
            if !timelines.is_done(point) && !polled.contains(&point.timeline) {
                polled.push(point.timeline);
                let _ = timelines.record_if_owned(point.timeline);
                self.poll(timelines, point.timeline);
            }
            // SAFETY: the sync point follows every use of these addresses.
            if timelines.is_done(point) && unsafe { self.memory.unmap(start, size) }.is_ok() {
                self.blocks.put(id, Status::Hole);
            } else {
                staying.push(id);
            }
        }
        staying.into_iter().rev().for_each(|id| self.vacated.push_front(id));
    }

    /// Releases each mapping that is free and whose work is complete, and says how many bytes.
    pub fn release_idle(&mut self) -> usize {
        let before = self.memory.resident();
        let runs =
            Zone::ALL.map(|zone| self.blocks.runs(zone, usize::MAX, |it| it == SyncPoint::DONE));
        // Such a run is one block. It keeps its id while it is cut from the end.
        for run in Vec::from_iter(runs.into_iter().flatten()) {
            for mapping in Vec::from_iter(self.memory.mappings_in(run.range())).into_iter().rev() {
                // SAFETY: the mapping's work is complete.
                if unsafe { self.memory.release(mapping.start) }.is_ok() {
                    let id = self.blocks.take_range(run.first, mapping);
                    match self.memory.range() {
                        Some(_) => self.blocks.put(id, Status::Hole),
                        None => self.blocks.remove(id),
                    }
                }
            }
        }
        before - self.memory.resident()
    }
}
