//! Blocks that have a kernel mapping each, outside the page map.
//!
//! Under a limit on addresses, a block that takes a good share of the limit is kept as glibc would
//! keep it. Only then can it grow without needing addresses for both its sizes at once, and its
//! addresses go back the moment that it is freed. So few such blocks fit that a short table holds them.
//!
//! A slot is one word, which only the block's owner changes, so Relaxed is enough.

use super::run::{Page, Run};
use crate::geometry::scaled;
use crate::os::blank;
use crate::policy::tuning::CONFINED_IDLE_ONE_IN;
use crate::sync::{AtomicBool, AtomicU64, Relaxed};

/// Bits 0..28: a block's pages. Bits 28..64: its first page.
const LEN_BITS: u32 = 28;
/// Each block takes at least this share of the limit.
const SLOTS: usize = 2 * CONFINED_IDLE_ONE_IN;
const EMPTY: u64 = 0;
/// The slot is taken, but its block has no address just now. Another may get the old one.
const IN_TRANSIT: u64 = 1;

/// [`Run::EMPTY`] packs to [`EMPTY`].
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
    slots: [AtomicU64; scaled(SLOTS, 1)],
}
blank!(Apart { is_used, slots });

impl Apart {
    pub const MAX_PAGES: usize = 1 << (LEN_BITS - 1);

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

    /// Whether a block of `pages` is to be mapped apart, under a `limit` on addresses.
    #[inline]
    pub fn suits(pages: usize, limit: usize) -> bool {
        (limit / SLOTS..Self::MAX_PAGES).contains(&pages)
    }

    /// Replaces the block `old`, or none, by what `change` makes of it. After `None` it is as it was.
    pub fn replace(&self, old: Option<Run>, change: impl FnOnce() -> Option<Run>) -> Option<Run> {
        let bits = old.map_or(EMPTY, pack);
        let take =
            |slot: &&AtomicU64| slot.compare_exchange(bits, IN_TRANSIT, Relaxed, Relaxed).is_ok();
        let slot = self.slots.iter().find(take)?;
        self.is_used.store(true, Relaxed);
        let new = change();
        slot.store(new.map_or(bits, pack), Relaxed);
        new
    }
}
