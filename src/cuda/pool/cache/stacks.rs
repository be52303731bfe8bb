//! One stream's freed blocks, kept for requests of the same size. Any thread may use it, with no lock.
//!
//! A size hashes to a set of a few Treiber stacks, and each stack holds one size where it can. Only a stack's
//! top is ever compared, so sizes that share one cost misses and nothing else.

use std::sync::Arc;

use super::headers::{BlockHeader, BlockId, Headers};
use crate::cuda::order::HomeStream;
use crate::cuda::pool::policy::Zone;
use crate::sync::{Acquire, AtomicU64, Relaxed, Release};

/// One bit each in a word. The lower half is for small blocks.
const SETS: usize = if cfg!(tensalloc_loom) { 2 } else { 64 };
const WAYS: usize = if cfg!(tensalloc_loom) { 1 } else { 4 };

/// A stack's top: the block's number in the low half, and in the high half a count of changes, which
/// fails an exchange if the same block has left and come back.
#[derive(Clone, Copy)]
struct Top(u64);

impl Top {
    #[inline]
    fn block(self) -> Option<BlockId> {
        BlockId::new(self.0 as u32)
    }

    #[inline]
    fn replaced_by(self, number: u32) -> Self {
        Self((self.0 | u64::from(u32::MAX)).wrapping_add(1) | u64::from(number))
    }
}

#[derive(Debug)]
struct Stack(AtomicU64);

impl Stack {
    #[inline]
    fn top(&self) -> Top {
        // Acquire pairs with `replace`, for the top's header.
        Top(self.0.load(Acquire))
    }

    /// Makes `number` the top, if `top` still is.
    #[inline]
    fn replace(&self, top: Top, number: u32) -> bool {
        // Release pairs with `top`: it hands over the header, and the work queued on the block.
        self.0.compare_exchange(top.0, top.replaced_by(number).0, Release, Relaxed).is_ok()
    }
}

/// Stacks of freed blocks, by size.
#[derive(Debug)]
#[repr(align(128))]
pub struct Cache {
    sets: [[Stack; WAYS]; SETS],
    /// The sets that have had a push since they were drained. A hint: a race may lose a bit.
    used: AtomicU64,
}

impl Default for Cache {
    fn default() -> Self {
        let set = |_| core::array::from_fn(|_| Stack(AtomicU64::new(0)));
        Self { sets: core::array::from_fn(set), used: AtomicU64::new(0) }
    }
}

impl Cache {
    #[inline]
    fn set_of(size: usize) -> usize {
        // Fibonacci hashing, since sizes share their low bits.
        let hash = ((size as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 59) as usize;
        Zone::of(size) as usize * (SETS / 2) + hash % (SETS / 2)
    }

    /// Takes a storage's block of exactly `size` bytes.
    #[inline]
    pub fn pop(&self, headers: &Headers, size: usize) -> Option<BlockId> {
        self.pop_of(headers, size, None)
    }

    /// Takes a block of exactly `size` bytes that has this home. Streams that are known by handle may
    /// share a cache.
    #[inline]
    pub(crate) fn pop_of(
        &self,
        headers: &Headers,
        size: usize,
        home: Option<HomeStream>,
    ) -> Option<BlockId> {
        self.sets[Self::set_of(size)].iter().find_map(|stack| {
            loop {
                let top = stack.top();
                let block = top.block()?;
                let header = headers.get(block);
                if (header.size(), header.home()) != (size, home) {
                    return None;
                }
                if stack.replace(top, header.below.load(Relaxed)) {
                    return Some(block);
                }
            }
        })
    }

    /// Keeps `block`, which the caller gives up.
    #[inline]
    pub fn push(&self, headers: &Headers, block: BlockId) {
        let header = headers.get(block);
        let size = header.size();
        let index = Self::set_of(size);
        let is_alike = |top: &BlockHeader| (top.size(), top.home()) == (size, header.home());
        let suits = |stack: &&Stack| stack.top().block().is_none_or(|b| is_alike(headers.get(b)));
        let set = &self.sets[index];
        let stack = set.iter().find(suits).unwrap_or(&set[WAYS - 1]);
        loop {
            let top = stack.top();
            header.below.store(BlockId::number(top.block()), Relaxed);
            header.stacked.store(size.wrapping_add(stacked(headers, top)), Relaxed);
            if stack.replace(top, BlockId::number(Some(block))) {
                break;
            }
        }
        if self.used.load(Relaxed) & (1 << index) == 0 {
            self.used.fetch_or(1 << index, Relaxed);
        }
    }

    /// Hands over the large blocks, but for any that a racing push hides.
    #[inline]
    pub fn drain_large(&self, headers: &Headers, mut each: impl FnMut(BlockId)) {
        let used = self.used.load(Relaxed);
        let small = (1 << (SETS / 2)) - 1;
        let mut sets = used & !small;
        if sets != 0 {
            self.used.store(used & small, Relaxed);
        }
        while sets != 0 {
            self.drain_set(sets.trailing_zeros() as usize, headers, &mut each);
            sets &= sets - 1;
        }
    }

    /// Hands over every block that was pushed before this call and has not been popped.
    pub fn drain(&self, headers: &Headers, mut each: impl FnMut(BlockId)) {
        self.used.store(0, Relaxed);
        (0..SETS).for_each(|set| self.drain_set(set, headers, &mut each));
    }

    #[inline]
    fn drain_set(&self, set: usize, headers: &Headers, each: &mut impl FnMut(BlockId)) {
        for stack in &self.sets[set] {
            let mut next = loop {
                let top = stack.top();
                if top.block().is_none() || stack.replace(top, 0) {
                    break top.block();
                }
            };
            while let Some(block) = next {
                next = BlockId::new(headers.get(block).below.load(Relaxed));
                each(block);
            }
        }
    }

    /// Whether nothing has been pushed since the last drain, but for what a racing push hides.
    pub fn seems_empty(&self) -> bool {
        self.used.load(Relaxed) == 0
    }

    /// The bytes held: exact, unless other threads are pushing or popping.
    pub fn bytes(&self, headers: &Headers) -> usize {
        let stacks = self.sets.iter().flatten();
        stacks.fold(0, |sum, stack| sum.saturating_add(stacked(headers, stack.top())))
    }
}

#[inline]
fn stacked(headers: &Headers, top: Top) -> usize {
    top.block().map_or(0, |block| headers.get(block).stacked.load(Relaxed))
}

/// The caches of blocks that are known by pointer. A stream's handle picks one, so that finding it takes
/// no lock and no table of streams.
#[derive(Clone, Debug, Default)]
pub struct SharedCaches([Arc<Cache>; Self::COUNT]);

impl SharedCaches {
    /// More than the streams that most programs use at once.
    const COUNT: usize = 32;

    #[inline]
    pub(crate) fn of(&self, home: HomeStream) -> &Arc<Cache> {
        let hash = home.0.get().wrapping_mul(0x9e37_79b9_7f4a_7c15);
        &self.0[(hash >> (64 - Self::COUNT.ilog2())) as usize]
    }
}
