//! The live blocks and their running totals, for the trace reader and the profiler.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use hashbrown::hash_table::{Entry, HashTable};

use super::{Action, Block};
use crate::Device;

/// Why a block cannot be entered.
#[derive(Debug)]
pub enum Refusal {
    IdIsLive,
    TotalOverflows,
    NoMemory,
}

/// A [`Block`] without its slot, packed: a heap recording can have millions live.
#[derive(Clone, Copy, Debug)]
struct Record {
    id: u64,
    bytes: u64,
    stream: u64,
    device: Device,
}

/// Takes memory in proportion to the most blocks live at once, however many come and go.
#[derive(Debug, Default)]
pub struct Ledger {
    /// By slot. Those in `vacant_slots` are stale.
    records: Vec<Record>,
    /// Hashed by their records' ids. A map of whole records would take twice the memory.
    live_slots: HashTable<u32>,
    vacant_slots: Vec<u32>,
    hasher: RandomState,
    by_device: BTreeMap<Device, u64>,
    total: u64,
}

impl Ledger {
    /// Enters `block`, and returns it with its slot.
    pub fn alloc(&mut self, block: Block) -> Result<Block, Refusal> {
        let Block { id, bytes, stream, device, .. } = block;
        let record = Record { id, bytes, stream, device };
        if self.vacant_slots.is_empty() {
            self.add_slot(record).ok_or(Refusal::NoMemory)?;
        }
        let id_in = |&slot: &u32| self.records[slot as usize].id;
        let rehash = |slot: &u32| self.hasher.hash_one(id_in(slot));
        self.live_slots.try_reserve(1, rehash).map_err(|_| Refusal::NoMemory)?;
        let hash = self.hasher.hash_one(id);
        let Entry::Vacant(entry) = self.live_slots.entry(hash, |slot| id_in(slot) == id, rehash)
        else {
            return Err(Refusal::IdIsLive);
        };
        self.total = self.total.checked_add(bytes).ok_or(Refusal::TotalOverflows)?;
        *self.by_device.entry(device).or_default() += bytes;
        let slot = self.vacant_slots.pop().expect("a slot was added if there was none");
        entry.insert(slot);
        self.records[slot as usize] = record;
        Ok(Block { slot: slot as usize, ..block })
    }

    /// Removes the block, if it is live.
    pub fn free(&mut self, id: u64) -> Option<Block> {
        let matches = |&slot: &u32| self.records[slot as usize].id == id;
        let entry = self.live_slots.find_entry(self.hasher.hash_one(id), matches);
        let (slot, _) = entry.ok()?.remove();
        let Record { id, bytes, stream, device } = self.records[slot as usize];
        self.total -= bytes;
        *self.by_device.entry(device).or_default() -= bytes;
        self.vacant_slots.push(slot);
        Some(Block { id, bytes, stream, device, slot: slot as usize })
    }

    /// Adds the only vacant slot, unless there is no memory for it.
    fn add_slot(&mut self, stale: Record) -> Option<()> {
        let slot = u32::try_from(self.records.len()).ok()?;
        self.records.try_reserve(1).ok()?;
        // Room for every slot, so that `free` cannot run out of memory.
        self.vacant_slots.try_reserve(self.records.len() + 1).ok()?;
        self.records.push(stale);
        self.vacant_slots.push(slot);
        Some(())
    }

    /// The running total that goes with `action`.
    pub fn live(&self, action: &Action) -> u64 {
        match action {
            Action::Alloc(Block { device, .. })
            | Action::Free(Block { device, .. })
            | Action::OutOfMemory { device, .. } => {
                self.by_device.get(device).copied().unwrap_or(0)
            }
            Action::Step => self.total,
        }
    }
}
