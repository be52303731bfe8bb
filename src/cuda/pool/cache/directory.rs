//! From the address of a block that is known by pointer to its header. A block stays here while it is in a
//! cache, so a free and its reuse write nothing to the table.
//!
//! It is a hash table of fixed size with open addressing. A slot holds only a block's number, and the
//! block's header has its address. An address may be in any of a few slots in a row, and every search
//! looks at all of them, so a removal needs no tombstone. Only a block that finds them full takes a lock.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::headers::{BlockHeader, BlockId, Headers};
use super::scaled;
use crate::sync::{Acquire, AtomicU32, Relaxed, Release};

/// Several times as many as a large model has live and cached tensors.
const SLOTS: usize = scaled(1 << 16, 16, 2);
const PROBES: usize = scaled(8, 4, 2);

/// Any thread may search it. Only the holder of the device's lock changes it.
#[derive(Debug)]
pub struct Directory {
    slots: Box<[AtomicU32; SLOTS]>,
    overflow: Mutex<HashMap<u64, BlockId>>,
}

impl Default for Directory {
    fn default() -> Self {
        let slots = Box::from_iter((0..SLOTS).map(|_| AtomicU32::new(0))).try_into();
        Self { slots: slots.expect("there are that many"), overflow: Mutex::default() }
    }
}

impl Directory {
    #[inline]
    fn slots_of(&self, address: u64) -> impl Iterator<Item = &AtomicU32> {
        // Fibonacci hashing, since addresses share their low bits.
        let first = (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOTS.ilog2())) as usize;
        (first..first + PROBES).map(|index| &self.slots[index % SLOTS])
    }

    fn overflow(&self) -> MutexGuard<'_, HashMap<u64, BlockId>> {
        self.overflow.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Enters the block that has just been allocated at `address`.
    #[inline]
    pub fn insert(&self, address: u64, block: BlockId) {
        match self.slots_of(address).find(|slot| slot.load(Relaxed) == 0) {
            // Release pairs with `find`: a search for another address reads this block's header too.
            Some(slot) => slot.store(BlockId::number(Some(block)), Release),
            None => drop(self.overflow().insert(address, block)),
        }
    }

    /// Undoes [`insert`](Self::insert).
    #[inline]
    pub fn remove(&self, address: u64, block: BlockId) {
        match self.slots_of(address).find(|slot| BlockId::new(slot.load(Relaxed)) == Some(block)) {
            Some(slot) => slot.store(0, Relaxed),
            None => drop(self.overflow().remove(&address)),
        }
    }

    /// The block that starts at `address`, live or cached.
    #[inline(always)]
    pub fn find<'a>(
        &self,
        headers: &'a Headers,
        address: u64,
    ) -> Option<(BlockId, &'a BlockHeader)> {
        for slot in self.slots_of(address) {
            // Acquire pairs with `insert`. Without it, the header could show an address that it had
            // before, which may be the one that is sought.
            if let Some(block) = BlockId::new(slot.load(Acquire))
                && let header = headers.get(block)
                && header.address() == address
            {
                return Some((block, header));
            }
        }
        self.find_in_overflow(address).map(|block| (block, headers.get(block)))
    }

    #[cold]
    fn find_in_overflow(&self, address: u64) -> Option<BlockId> {
        self.overflow().get(&address).copied()
    }
}
