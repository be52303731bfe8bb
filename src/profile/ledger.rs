//! The live blocks and their running totals, for the trace reader and the profiler.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};

use super::{Action, Block};
use crate::Device;

/// Why a block cannot be entered.
#[derive(Debug)]
pub enum Refusal {
    IdIsLive,
    TotalOverflows,
    NoMemory,
}

/// A [`Block`] without its id, packed: a heap recording can have millions live.
#[derive(Debug)]
struct Live {
    bytes: u64,
    stream: u64,
    device: Device,
    slot: u32,
}

/// Takes memory in proportion to the most blocks live at once, however many come and go.
#[derive(Debug, Default)]
pub struct Ledger {
    blocks: HashMap<u64, Live>,
    vacant_slots: Vec<u32>,
    by_device: BTreeMap<Device, u64>,
    total: u64,
}

impl Ledger {
    /// Enters `block`, and returns it with its slot.
    pub fn alloc(&mut self, block: Block) -> Result<Block, Refusal> {
        let Block {
            id,
            bytes,
            stream,
            device,
            ..
        } = block;
        let count = self.blocks.len();
        let new_slot = u32::try_from(count).map_err(|_| Refusal::NoMemory)?;
        self.blocks.try_reserve(1).map_err(|_| Refusal::NoMemory)?;
        if self.vacant_slots.is_empty() {
            // Room for every slot, so that `free` cannot run out of memory.
            self.vacant_slots
                .try_reserve(count + 1)
                .map_err(|_| Refusal::NoMemory)?;
        }
        let Entry::Vacant(entry) = self.blocks.entry(id) else {
            return Err(Refusal::IdIsLive);
        };
        self.total = self
            .total
            .checked_add(bytes)
            .ok_or(Refusal::TotalOverflows)?;
        *self.by_device.entry(device).or_default() += bytes;
        let slot = self.vacant_slots.pop().unwrap_or(new_slot);
        entry.insert(Live {
            bytes,
            stream,
            device,
            slot,
        });
        Ok(Block {
            slot: slot as usize,
            ..block
        })
    }

    /// Removes the block, if it is live.
    pub fn free(&mut self, id: u64) -> Option<Block> {
        let Live {
            bytes,
            stream,
            device,
            slot,
        } = self.blocks.remove(&id)?;
        self.total -= bytes;
        *self.by_device.entry(device).or_default() -= bytes;
        self.vacant_slots.push(slot);
        Some(Block {
            id,
            bytes,
            stream,
            device,
            slot: slot as usize,
        })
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
