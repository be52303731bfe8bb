//! The free blocks that growth has to look at.
//!
//! A fragmented pool has many free blocks that lie alone between live ones, and hold no whole handle. None
//! of them can join a run or be stitched, so walking them for each growth would be quadratic work for nothing.

use crate::cuda::pool::cache::BlockId;

/// Holds every free block that has a free neighbour or a whole handle, and perhaps others.
#[derive(Debug, Default)]
pub struct Candidates {
    members: Vec<BlockId>,
    /// By block.
    is_member: Vec<bool>,
}

impl Candidates {
    #[inline]
    pub fn add(&mut self, id: BlockId) {
        if self.is_member.len() <= id.index() {
            self.is_member.resize(id.index() + 1, false);
        }
        if !core::mem::replace(&mut self.is_member[id.index()], true) {
            self.members.push(id);
        }
    }

    /// Drops members that fail `keep`, from the latest back, until `most` have passed.
    pub fn prune(&mut self, most: usize, keep: impl Fn(BlockId) -> bool) {
        let mut kept = Vec::new();
        while kept.len() < most
            && let Some(id) = self.members.pop()
        {
            self.is_member[id.index()] = keep(id);
            kept.extend(self.is_member[id.index()].then_some(id));
        }
        self.members.extend(kept.into_iter().rev());
    }

    /// The latest first.
    pub fn iter(&self) -> impl Iterator<Item = BlockId> {
        self.members.iter().rev().copied()
    }
}
