//! One stream's freed blocks, kept for requests of the same size. Any thread may use it, with no lock.
//!
//! A size hashes to a set of a few Treiber stacks, and each stack holds one size where it can. Only a stack's
//! top is ever compared, so sizes that share one cost misses and nothing else.

use std::sync::Arc;

use super::headers::{BlockHeader, BlockId, Headers};
use super::scaled;
use crate::cuda::order::HomeStream;
use crate::cuda::pool::policy::Zone;
use crate::sync::{Acquire, AtomicU64, Relaxed, Release};

/// One bit each in a word. The lower half is for small blocks.
const SETS: usize = scaled(64, 2, 2);
const WAYS: usize = scaled(4, 2, 1);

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

    /// Empties the stack, and returns what was its top.
    #[inline]
    fn take(&self) -> Option<BlockId> {
        loop {
            let top = self.top();
            if top.block().is_none() || self.replace(top, 0) {
                return top.block();
            }
        }
    }
}

/// Which blocks a drain takes. `Large` and `Seen` look only at the sets that are marked as used, and a push
/// that races with a drain can lose its mark. Such a block stays in the cache, where a pop or `All` finds it.
#[derive(Clone, Copy, Debug)]
pub enum Drain {
    /// The large ones in marked sets.
    Large,
    /// Those of every size in marked sets.
    Seen,
    /// Each that was pushed before the call and has not been popped. It looks at every stack.
    All,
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

    /// Takes a block of exactly `size` bytes that has this home, or with none a storage's. Streams that
    /// are known by handle may share a cache.
    #[inline(always)]
    pub fn pop<'a>(
        &self,
        headers: &'a Headers,
        size: usize,
        home: Option<HomeStream>,
    ) -> Option<(BlockId, &'a BlockHeader)> {
        for stack in &self.sets[Self::set_of(size)] {
            while let top = stack.top()
                && let Some(block) = top.block()
                && let header = headers.get(block)
                && (header.size(), header.home()) == (size, home)
            {
                if stack.replace(top, header.below.load(Relaxed)) {
                    return Some((block, header));
                }
            }
        }
        None
    }

    /// Keeps `block`, whose header this is, and which the caller gives up.
    #[inline(always)]
    pub fn push(&self, headers: &Headers, block: BlockId, header: &BlockHeader) {
        let (size, home) = (header.size(), header.home());
        let (set, mut way) = (Self::set_of(size), 0);
        loop {
            let stack = &self.sets[set][way];
            let top = stack.top();
            let below = top.block().map(|below| headers.get(below));
            if way + 1 < WAYS && below.is_some_and(|it| (it.size(), it.home()) != (size, home)) {
                way += 1;
                continue;
            }
            let stacked = below.map_or(0, |below| below.stacked.load(Relaxed));
            header.below.store(BlockId::number(top.block()), Relaxed);
            header.stacked.store(size.wrapping_add(stacked), Relaxed);
            if stack.replace(top, BlockId::number(Some(block))) {
                break;
            }
        }
        if self.used.load(Relaxed) & (1 << set) == 0 {
            self.used.fetch_or(1 << set, Relaxed);
        }
    }

    /// Takes blocks out, and hands each to `each`.
    #[inline]
    pub fn drain(&self, headers: &Headers, which: Drain, mut each: impl FnMut(BlockId)) {
        let used = self.used.load(Relaxed);
        let mut sets = match which {
            Drain::Large => used & (u64::MAX << (SETS / 2)),
            Drain::Seen => used,
            Drain::All => u64::MAX >> (64 - SETS),
        };
        if sets != 0 {
            self.used.store(used & !sets, Relaxed);
        }
        while sets != 0 {
            for stack in &self.sets[sets.trailing_zeros() as usize] {
                let mut next = stack.take();
                while let Some(block) = next {
                    next = BlockId::new(headers.get(block).below.load(Relaxed));
                    each(block);
                }
            }
            sets &= sets - 1;
        }
    }

    /// Whether no set is marked as used, so that [`Drain::Seen`] would find nothing.
    #[inline]
    pub fn seems_empty(&self) -> bool {
        self.used.load(Relaxed) == 0
    }

    /// The bytes held: exact, unless other threads are pushing or popping.
    pub fn bytes(&self, headers: &Headers) -> usize {
        let tops = self.sets.iter().flatten().filter_map(|stack| stack.top().block());
        tops.fold(0, |sum, top| sum.saturating_add(headers.get(top).stacked.load(Relaxed)))
    }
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
