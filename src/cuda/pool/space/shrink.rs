//! Giving memory back to the driver.

use std::collections::HashSet;

use super::AddressSpace;
use super::stitches::Stitch;
use crate::cuda::order::{SyncPoint, Timelines};
use crate::cuda::pool::blocks::{Block, Status};
use crate::cuda::pool::policy::{self, Zone};

impl AddressSpace {
    /// Tries again to undo the mappings that failed.
    pub fn unmap_stuck(&mut self) {
        self.stuck.retain(|&id| {
            let Block { start, size, .. } = self.blocks[id];
            // SAFETY: no work has used these addresses.
            let unmapped = unsafe { self.memory.unmap(start, size) };
            unmapped.map(|()| self.blocks.put(id, Status::Hole)).is_err()
        });
    }

    /// Unmaps the stitches that have been discarded. Those that the driver refuses stay for the next time.
    pub(super) fn unmap_discarded_stitches(&mut self) {
        // SAFETY: a stitch is discarded only once its work is complete. One that is outside the pool's range
        // has a reservation to itself.
        self.stitches.reclaim(|range, is_in_range| unsafe {
            self.memory.remove_aliases(range.clone()).is_ok()
                && (is_in_range || self.memory.unreserve_outside(range).is_ok())
        });
    }

    /// The sync points that say when the idle stitches may be unmapped.
    pub fn last_uses_of_stitches(&self) -> impl Iterator<Item = SyncPoint> {
        self.stitches.idle().map(Stitch::last_use)
    }

    pub fn has_surplus_stitches(&self) -> bool {
        self.stitches.has_surplus(policy::idle_aliases(self.memory.mapping_count()))
    }

    /// Unmaps the oldest idle stitches whose work is known to be complete, until there is no surplus.
    pub fn evict_surplus_stitches(&mut self, timelines: &Timelines) {
        let most = policy::idle_aliases(self.memory.mapping_count());
        self.stitches
            .discard_oldest(|it| it.has_surplus(most), |it| timelines.is_done(it.last_use()));
        self.unmap_discarded_stitches();
    }

    /// Releases each mapping that is free and whose work is complete, and says how many bytes.
    pub fn release_idle(&mut self, timelines: &Timelines) -> usize {
        let before = self.memory.resident();
        let runs =
            Zone::ALL.map(|zone| self.blocks.runs(zone, usize::MAX, |it| it == SyncPoint::DONE));
        let runs = Vec::from_iter(runs.into_iter().flatten());
        let mappings = runs.iter().flat_map(|run| self.memory.mappings_in(run.range()));
        let idle = HashSet::<u64>::from_iter(mappings.map(|mapping| mapping.start));
        // Every block of a stitch has had a part of each handle, and has left its sync point there. So one
        // handle whose work is complete proves that of the whole stitch.
        self.stitches.discard_idle(|it| {
            timelines.is_done(it.last_use()) || it.homes().any(|home| idle.contains(&home))
        });
        self.unmap_discarded_stitches();
        // Such a run is one block. It keeps its id while it is cut from the end.
        for run in runs {
            for mapping in Vec::from_iter(self.memory.mappings_in(run.range())).into_iter().rev() {
                // SAFETY: the mapping's work is complete.
                if unsafe { self.memory.release(mapping.start) } {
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
