//! Blocks that have a kernel mapping each, outside the page map.
//!
//! Under a limit on addresses, a block that takes a good share of the limit is kept as glibc would
//! keep it. Only then can it grow without needing addresses for both its sizes at once, and its
//! addresses go back the moment that it is freed. So few such blocks fit that a short table holds them.
//!
//! A slot is one word, which only the block's owner changes, so Relaxed is enough.

use super::Pool;
use super::run::{Page, Run};
use crate::heap::geometry::{PAGE, scaled};
use crate::heap::tuning::APART_ONE_IN;
use crate::os::{Os, blank};
use crate::sync::{AtomicBool, AtomicU64, Relaxed};

/// Bits 0..28: a block's pages. Bits 28..64: its first page.
const LEN_BITS: u32 = 28;
const EMPTY: u64 = 0;
/// The slot is taken, but its block has no address just now. Another may get the old one.
const IN_TRANSIT: u64 = 1;

fn pack(run: Run) -> u64 {
    (run.start.0 << LEN_BITS | run.len()) as u64
}

fn unpack(bits: u64) -> Option<Run> {
    let len = bits as usize % (1 << LEN_BITS);
    (bits > IN_TRANSIT).then(|| Run::new(Page((bits >> LEN_BITS) as usize), len))
}

pub struct Apart {
    /// Whether any slot has ever been used.
    is_used: AtomicBool,
    slots: [AtomicU64; scaled(APART_ONE_IN, 1)],
}
blank!(Apart { is_used, slots });

impl Apart {
    /// The pages of the block that starts at `addr`.
    #[inline]
    pub fn find(&self, addr: usize) -> Option<Run> {
        self.blocks().find(|run| run.start.addr() == addr)
    }

    #[inline]
    pub fn blocks(&self) -> impl Iterator<Item = Run> {
        let used = if self.is_used.load(Relaxed) { &self.slots[..] } else { &[] };
        used.iter().filter_map(|slot| unpack(slot.load(Relaxed)))
    }

    /// Marks as in transit the slot that holds `bits`.
    fn take(&self, bits: u64) -> Option<&AtomicU64> {
        self.slots
            .iter()
            .find(|slot| slot.compare_exchange(bits, IN_TRANSIT, Relaxed, Relaxed).is_ok())
    }
}

impl<O: Os> Pool<O> {
    /// Whether a block of `pages`, aligned to `align` pages, is to be mapped apart.
    #[inline]
    pub fn belongs_apart(&self, pages: usize, align: usize) -> bool {
        self.ceilings.addresses().is_some_and(|limit| {
            (limit / APART_ONE_IN..1 << (LEN_BITS - 1)).contains(&pages)
                && align * PAGE <= self.os.page_size()
                && !self.is_pinned()
        })
    }

    /// Maps a block of at least `pages`, which reads as zeros.
    pub fn map_apart(&self, pages: usize) -> Option<Run> {
        let slot = self.apart.take(EMPTY)?;
        self.apart.is_used.store(true, Relaxed);
        let run = self.grow_apart(0, pages, |len| self.os.map_apart(len));
        slot.store(run.map_or(EMPTY, pack), Relaxed);
        run
    }

    /// Gives `block` at least `pages`. After `None` it is as it was.
    ///
    /// # Safety
    ///
    /// `block` was mapped apart, and is the caller's.
    pub unsafe fn resize_apart(&self, block: Run, pages: usize) -> Option<Run> {
        let slot = self.apart.take(pack(block))?;
        // SAFETY: the caller's contract.
        let resize = |len| unsafe { self.os.resize(block.extent(), len) };
        let run = self.grow_apart(block.len(), pages, resize);
        slot.store(pack(run.unwrap_or(block)), Relaxed);
        run
    }

    /// Counts a block's change from `old` pages to at least `new`, and has `map` carry it out.
    fn grow_apart(
        &self,
        old: usize,
        new: usize,
        map: impl Fn(usize) -> Option<usize>,
    ) -> Option<Run> {
        let new =
            Some(new.next_multiple_of(self.kernel_page())).filter(|new| new >> LEN_BITS == 0)?;
        let added = new.saturating_sub(old);
        self.make_room(added)?;
        let addr =
            map(new * PAGE).or_else(|| self.surrender(usize::MAX).then(|| map(new * PAGE))?);
        self.budget.settle(0, if addr.is_some() { old.saturating_sub(new) } else { added });
        Some(Run::new(Page::containing(addr?), new))
    }

    /// # Safety
    ///
    /// `block` was mapped apart, is the caller's, and is not used again.
    pub unsafe fn unmap_apart(&self, block: Run) {
        // First, because another block may get the address as soon as it is unmapped.
        self.apart.take(pack(block)).into_iter().for_each(|slot| slot.store(EMPTY, Relaxed));
        // SAFETY: the caller's contract.
        unsafe { self.os.unmap(block.extent()) };
        self.budget.settle(0, block.len());
    }
}
