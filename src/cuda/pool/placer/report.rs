//! What the placer holds, for statistics, snapshots and checks.

use core::ptr::NonNull;
use std::sync::Arc;

use super::Placer;
use crate::cuda::driver::Address;
use crate::cuda::order::TimelineId;
use crate::cuda::pool::blocks::{Block, Status};
use crate::cuda::pool::cache::BlockId;
use crate::cuda::pool::policy::Zone;
use crate::cuda::pool::stats::{BlockState, PoolStats, Segment, SegmentBlock};

impl Placer {
    /// The counters, but for the waits of uses.
    pub fn stats(&self) -> PoolStats {
        let mut caches = Vec::from_iter(self.accounts.iter().filter_map(|it| it.cache.as_ref()));
        caches.sort_unstable_by_key(|cache| Arc::as_ptr(cache));
        caches.dedup_by_key(|cache| Arc::as_ptr(cache));
        let in_caches = caches.iter().map(|cache| cache.bytes(&self.headers));
        let resident = self.memory().resident();
        let live = in_caches.fold(self.allocated, usize::saturating_sub).min(resident);
        PoolStats {
            live,
            cached: resident - live,
            resident,
            peak: self.memory().peak(),
            driver_calls: self.memory().calls(),
            stream_waits: self.space.waits(),
            use_waits: 0,
            moves: self.space.moves(),
        }
    }

    /// The bytes that are mapped, by zone.
    pub fn resident_by_zone(&self) -> [usize; 2] {
        let small = self.space.resident_for_small();
        [small, self.memory().resident() - small]
    }

    fn allocated_blocks(&self) -> impl Iterator<Item = (BlockId, &Block)> {
        self.space.blocks().chain().iter().filter(|(_, block)| block.status == Status::Allocated)
    }

    /// The allocated blocks that any of `pointers` lie in.
    pub fn blocks_at(&self, pointers: &[NonNull<u8>]) -> Vec<BlockId> {
        let is_hit = |block: &Block| pointers.iter().any(|&it| block.holds(Address::of(it).0));
        self.allocated_blocks().filter_map(|(id, block)| is_hit(block).then_some(id)).collect()
    }

    /// Every mapped byte, in address order.
    pub fn segments(&mut self) -> Vec<Segment> {
        self.process_events(None);
        let mut blocks = Vec::from_iter(self.space.blocks().chain().iter());
        blocks.sort_unstable_by_key(|(_, block)| block.start);
        let mut segments: Vec<Segment> = Vec::new();
        for (id, &Block { start: address, size, status, zone, before, .. }) in blocks {
            let (state, timeline) = match status {
                Status::Allocated => (BlockState::Live, self.headers.get(id).timeline()),
                Status::Free(it) if it.timeline == TimelineId::DONE => {
                    (BlockState::Free, it.timeline)
                }
                Status::Free(it) => (BlockState::Pending, it.timeline),
                _ => continue,
            };
            let block = SegmentBlock { address, size, state, stream: timeline.0.into() };
            match segments.last_mut() {
                Some(last) if before.is_some() && last.address + last.size as u64 == address => {
                    last.size += size;
                    last.blocks.push(block);
                }
                _ => {
                    let is_large = zone == Zone::Large;
                    segments.push(Segment { address, size, is_large, blocks: vec![block] });
                }
            }
        }
        segments
    }

    /// Panics unless the books balance, given the block of each use that keeps a timeline open.
    pub fn check(&self, uses: impl Iterator<Item = BlockId>) {
        assert_eq!(self.space.check(&self.timelines), self.allocated);
        let uses =
            uses.inspect(|&id| assert_eq!(self.space.blocks()[id].status, Status::Allocated));
        let pointers = self.allocated_blocks().filter_map(|(id, _)| self.headers.get(id).home());
        let references = self.timelines.ids().map(|id| self.timelines[id].references());
        assert_eq!(references.sum::<usize>(), uses.count() + pointers.count());
    }
}
