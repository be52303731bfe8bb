//! Idle blocks, found by layout or by age in constant time.

use core::alloc::Layout;
use std::collections::HashMap;

use crate::storage::Block;

/// Each block is on two lists, from oldest to newest: that of all blocks, and that of its layout.
const ALL: usize = 0;
const ALIKE: usize = 1;

#[derive(Clone, Copy, Default)]
struct Links {
    older: Option<usize>,
    newer: Option<usize>,
}

struct Slot {
    block: Option<Block>,
    links: [Links; 2],
}

#[derive(Default)]
pub struct Lru {
    slots: Vec<Slot>,
    /// Slots with no block. It has room for all of them, so that taking a block never allocates.
    vacant: Vec<usize>,
    oldest: Option<usize>,
    newest: Option<usize>,
    newest_alike: HashMap<Layout, usize>,
    bytes: usize,
}

impl Lru {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Gives `block` back if there is no memory to track it.
    pub fn insert(&mut self, block: Block) -> Result<(), Block> {
        if self.newest_alike.try_reserve(1).is_err() {
            return Err(block);
        }
        let Some(index) = self.vacant.pop().or_else(|| self.grow()) else {
            return Err(block);
        };
        let older = [self.newest.replace(index), self.newest_alike.insert(block.layout(), index)];
        for list in [ALL, ALIKE] {
            self.slots[index].links[list] = Links { older: older[list], newer: None };
            if let Some(older) = older[list] {
                self.slots[older].links[list].newer = Some(index);
            }
        }
        self.oldest.get_or_insert(index);
        self.bytes += block.size();
        self.slots[index].block = Some(block);
        Ok(())
    }

    /// The newest block of this layout, which is the likeliest to be in the CPU's caches.
    pub fn take(&mut self, layout: Layout) -> Option<Block> {
        self.remove(*self.newest_alike.get(&layout)?)
    }

    pub fn take_oldest(&mut self) -> Option<Block> {
        self.remove(self.oldest?)
    }

    fn grow(&mut self) -> Option<usize> {
        self.slots.try_reserve(1).ok()?;
        self.vacant.try_reserve(self.slots.len() + 1).ok()?;
        self.slots.push(Slot { block: None, links: Default::default() });
        Some(self.slots.len() - 1)
    }

    fn remove(&mut self, index: usize) -> Option<Block> {
        let block = self.slots[index].block.take()?;
        let links = self.slots[index].links;
        for list in [ALL, ALIKE] {
            let Links { older, newer } = links[list];
            if let Some(older) = older {
                self.slots[older].links[list].newer = newer;
            }
            if let Some(newer) = newer {
                self.slots[newer].links[list].older = older;
            }
        }
        if self.oldest == Some(index) {
            self.oldest = links[ALL].newer;
        }
        if self.newest == Some(index) {
            self.newest = links[ALL].older;
        }
        match links[ALIKE] {
            Links { newer: Some(_), .. } => {}
            Links { older: Some(older), .. } => {
                *self.newest_alike.get_mut(&block.layout())? = older
            }
            _ => _ = self.newest_alike.remove(&block.layout()),
        }
        self.vacant.push(index);
        self.bytes -= block.size();
        Some(block)
    }
}
