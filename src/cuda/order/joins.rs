//! Sync points that stand for several, for memory that was freed behind more than one timeline.

use core::slice;
use std::collections::HashMap;

use super::sync_point::{SyncPoint, TimelineId};

/// Joins that no memory bears are remembered up to this many, since finding them visits each free block.
const UNUSED_JOINS: usize = 16;

/// The parts of each join, by its epoch. A join that is not here is complete.
#[derive(Debug, Default)]
pub struct Joins {
    parts: HashMap<u64, Vec<SyncPoint>>,
    /// How many were left by the last search for unused ones.
    used: usize,
}

impl Joins {
    pub fn len(&self) -> usize {
        self.parts.len()
    }

    /// `epoch` has never been used.
    pub fn insert(&mut self, epoch: u64, parts: Vec<SyncPoint>) -> SyncPoint {
        self.parts.insert(epoch, parts);
        SyncPoint { timeline: TimelineId::JOINED, epoch }
    }

    /// The sync points on single timelines that `point` stands for.
    #[inline]
    pub fn parts<'a>(&'a self, point: &'a SyncPoint) -> &'a [SyncPoint] {
        match point.timeline {
            TimelineId::JOINED => self.parts.get(&point.epoch).map_or(&[], Vec::as_slice),
            _ => slice::from_ref(point),
        }
    }

    /// Forgets the joins that are complete. If many are new, it also forgets those that are not `in_use`:
    /// when a stream waits for a join and reuses its memory, nothing may ever see the join complete.
    pub fn prune(
        &mut self,
        is_done: impl Fn(&SyncPoint) -> bool,
        in_use: impl Iterator<Item = SyncPoint>,
    ) {
        self.parts.retain(|_, parts| !parts.iter().all(&is_done));
        if self.parts.len() > UNUSED_JOINS + 2 * self.used {
            self.parts = in_use.filter_map(|join| self.parts.remove_entry(&join.epoch)).collect();
            self.used = self.parts.len();
        }
    }
}
