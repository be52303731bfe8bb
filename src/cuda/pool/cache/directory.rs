//! From the address of a live block to its header, for blocks that are known by pointer.
//!
//! It is a hash table of fixed size with open addressing. A slot holds only a block's number, and the
//! block's header has its address. An address may be in any of a few slots in a row, and every search
//! looks at all of them, so a removal needs no tombstone. Only a block that finds them full takes a lock.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::headers::{BlockId, Headers};
use crate::sync::{Acquire, AtomicU32, Relaxed, Release};

/// Several times as many as a large model has live tensors.
const SLOTS: usize = if cfg!(tensalloc_loom) { 2 } else { 1 << 16 };
const PROBES: usize = if cfg!(tensalloc_loom) { 2 } else { 8 };

/// Any thread may use it.
#[derive(Debug)]
pub struct Directory {
    slots: Box<[AtomicU32]>,
    overflow: Mutex<HashMap<u64, BlockId>>,
}

impl Default for Directory {
    fn default() -> Self {
        Self { slots: (0..SLOTS).map(|_| AtomicU32::new(0)).collect(), overflow: Mutex::default() }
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

    /// Enters a block that the caller holds.
    #[inline]
    pub fn insert(&self, headers: &Headers, block: BlockId) {
        let (address, number) = (headers.get(block).address(), BlockId::number(Some(block)));
        // Release pairs with `slot_of`: a search for another address reads this block's header too.
        let take = |slot: &AtomicU32| slot.compare_exchange(0, number, Release, Relaxed).is_ok();
        if !self.slots_of(address).any(take) {
            self.overflow().insert(address, block);
        }
    }

    #[inline]
    fn slot_of(&self, headers: &Headers, address: u64) -> Option<(&AtomicU32, BlockId)> {
        self.slots_of(address).find_map(|slot| {
            // Acquire pairs with `insert`. Without it, the header could show an address that it had
            // before, which may be the one that is sought.
            let block = BlockId::new(slot.load(Acquire))?;
            (headers.get(block).address() == address).then_some((slot, block))
        })
    }

    /// The live block that starts at `address`.
    #[inline]
    pub fn find(&self, headers: &Headers, address: u64) -> Option<BlockId> {
        let found = self.slot_of(headers, address).map(|(_, block)| block);
        found.or_else(|| self.overflow().get(&address).copied())
    }

    /// Takes that block out. Of two calls for one address, only one gets it.
    #[inline]
    pub fn remove(&self, headers: &Headers, address: u64) -> Option<BlockId> {
        let Some((slot, block)) = self.slot_of(headers, address) else {
            return self.overflow().remove(&address);
        };
        let number = BlockId::number(Some(block));
        slot.compare_exchange(number, 0, Relaxed, Relaxed).is_ok().then_some(block)
    }
}
