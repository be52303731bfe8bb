//! From the address of a live block to its ticket, for blocks that are known by pointer.
//!
//! It is a hash table of fixed size with open addressing. A slot holds only a block's number, and the
//! block's ticket has its address. An address may be in any of a few slots in a row, and every search
//! looks at all of them, so a removal needs no tombstone. Only a block that finds them full takes a lock.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::tickets::{PieceId, Tickets};
use crate::sync::{Acquire, AtomicU32, Relaxed, Release};

/// Several times as many as a large model has live tensors.
const SLOTS: usize = if cfg!(tensalloc_loom) { 2 } else { 1 << 16 };
const PROBES: usize = if cfg!(tensalloc_loom) { 2 } else { 8 };

/// Any thread may use it.
#[derive(Debug)]
pub struct Directory {
    slots: Box<[AtomicU32]>,
    overflow: Mutex<HashMap<u64, PieceId>>,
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

    fn overflow(&self) -> MutexGuard<'_, HashMap<u64, PieceId>> {
        self.overflow.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Enters a block that the caller holds.
    #[inline]
    pub fn insert(&self, tickets: &Tickets, block: PieceId) {
        let (address, number) = (tickets.get(block).address(), PieceId::number(Some(block)));
        // Release pairs with `slot_of`: a search for another address reads this block's ticket too.
        let take = |slot: &AtomicU32| slot.compare_exchange(0, number, Release, Relaxed).is_ok();
        if !self.slots_of(address).any(take) {
            self.overflow().insert(address, block);
        }
    }

    #[inline]
    fn slot_of(&self, tickets: &Tickets, address: u64) -> Option<(&AtomicU32, PieceId)> {
        self.slots_of(address).find_map(|slot| {
            // Acquire pairs with `insert`. Without it, the ticket could show an address that it had
            // before, which may be the one that is sought.
            let block = PieceId::new(slot.load(Acquire))?;
            (tickets.get(block).address() == address).then_some((slot, block))
        })
    }

    /// The live block that starts at `address`.
    #[inline]
    pub fn find(&self, tickets: &Tickets, address: u64) -> Option<PieceId> {
        let found = self.slot_of(tickets, address).map(|(_, block)| block);
        found.or_else(|| self.overflow().get(&address).copied())
    }

    /// Takes that block out. Of two calls for one address, only one gets it.
    #[inline]
    pub fn remove(&self, tickets: &Tickets, address: u64) -> Option<PieceId> {
        let Some((slot, block)) = self.slot_of(tickets, address) else {
            return self.overflow().remove(&address);
        };
        let number = PieceId::number(Some(block));
        slot.compare_exchange(number, 0, Relaxed, Relaxed).is_ok().then_some(block)
    }
}
