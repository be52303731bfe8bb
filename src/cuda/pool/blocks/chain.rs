//! The table of blocks, chained in address order.

use core::iter::successors;
use core::ops::{Index, IndexMut, Range};

use super::block::{Block, Run, Status};
use crate::cuda::order::SyncPoint;
use crate::cuda::pool::cache::BlockId;

#[derive(Debug, Default)]
pub struct Chain {
    all: Vec<Block>,
    spare: Vec<BlockId>,
}

impl Index<BlockId> for Chain {
    type Output = Block;

    #[inline]
    fn index(&self, id: BlockId) -> &Block {
        &self.all[id.index()]
    }
}

impl IndexMut<BlockId> for Chain {
    #[inline]
    fn index_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.all[id.index()]
    }
}

impl Chain {
    #[inline]
    pub(super) fn insert(&mut self, block: Block) -> BlockId {
        if let Some(id) = self.spare.pop() {
            self[id] = block;
            return id;
        }
        self.all.push(block);
        let number = u32::try_from(self.all.len()).ok();
        number.and_then(BlockId::new).expect("no device holds 2^32 blocks")
    }

    #[inline]
    pub(super) fn discard(&mut self, id: BlockId) {
        self[id].status = Status::Spare;
        self.spare.push(id);
    }

    /// Cuts a block that is in no list after `size` bytes, and returns the rest.
    #[inline]
    pub(super) fn split(&mut self, id: BlockId, size: usize) -> BlockId {
        let whole = self[id];
        let (start, before) = (whole.start + size as u64, Some(id));
        let rest = self.insert(Block { start, size: whole.size - size, before, ..whole });
        if let Some(after) = whole.after {
            self[after].before = Some(rest);
        }
        (self[id].size, self[id].after) = (size, Some(rest));
        rest
    }

    /// Joins two neighbours that are in no list.
    #[inline]
    pub(super) fn absorb_next(&mut self, id: BlockId) {
        let next = self[id].after.expect("the block has a neighbour");
        let Block { size, after, .. } = self[next];
        if let Some(after) = after {
            self[after].before = Some(id);
        }
        self[id].size += size;
        self[id].after = after;
        self.discard(next);
    }

    /// Every block, in no order.
    pub fn iter(&self) -> impl Iterator<Item = (BlockId, &Block)> {
        let numbered = (1..).filter_map(BlockId::new).zip(&self.all);
        numbered.filter(|(_, block)| block.status != Status::Spare)
    }

    /// The blocks, from `from` on, that hold some of `range`.
    pub fn overlapping(&self, from: BlockId, range: Range<u64>) -> impl Iterator<Item = BlockId> {
        successors(Some(from), |&id| self[id].after)
            .skip_while(move |&id| self[id].end() <= range.start)
            .take_while(move |&id| self[id].start < range.end)
    }

    /// The sync points of those of them that are free.
    pub fn sync_points(&self, from: BlockId, range: Range<u64>) -> impl Iterator<Item = SyncPoint> {
        self.overlapping(from, range).filter_map(|id| self[id].sync_point())
    }

    /// The block `id` with the `usable` free blocks that lie in a row on either side of it.
    pub fn run_around(&self, id: BlockId, usable: impl Fn(SyncPoint) -> bool) -> Run {
        let furthest = |step: fn(&Block) -> Option<BlockId>| {
            let row = successors(step(&self[id]), |&id| step(&self[id]));
            row.take_while(|&id| self[id].sync_point().is_some_and(&usable)).last().unwrap_or(id)
        };
        let (first, last) = (furthest(|it| it.before), furthest(|it| it.after));
        let start = self[first].start;
        Run { first, start, size: (self[last].end() - start) as usize }
    }

    /// The longest run of `usable` free blocks that holds `first`, if it starts there.
    pub fn run_from(&self, first: BlockId, usable: impl Fn(SyncPoint) -> bool) -> Option<Run> {
        let is_usable = |id: &BlockId| self[*id].sync_point().is_some_and(&usable);
        if self[first].before.as_ref().is_some_and(is_usable) {
            return None;
        }
        let last = successors(Some(first), |&id| self[id].after).take_while(is_usable).last()?;
        let start = self[first].start;
        Some(Run { first, start, size: (self[last].end() - start) as usize })
    }
}
