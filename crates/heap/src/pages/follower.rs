//! Gives a large block its huge pages as the program writes it.
//!
//! A block may be larger than the [debt](super::debt) allows at once. The rest of it then waits here, and
//! the reclaimer advises it piece by piece, just ahead of the writes that pay for the pieces before.
//!
//! That is advice on pages that the reclaimer does not own. It changes no byte, but it splits a mapping,
//! which must not happen in the middle of a move, or once the addresses are the program's own. So the
//! reclaimer marks a slot busy while it advises, and whoever moves or unmaps pages first
//! [withdraws](Follower::withdraw) them. The end of the mark also publishes the backing and the debt
//! that the reclaimer has recorded, which have to move with the pages.

use super::memory::Memory;
use super::run::{Page, Run};
use crate::geometry::{HUGE_PAGE, scaled};
use crate::os::{Backing, Os, Presence, blank};
use crate::sync::{Acquire, AtomicU64, AtomicUsize, Relaxed, Release};

/// The reclaimer is advising the run.
const BUSY: u64 = 1 << 63;
/// The run was withdrawn while it was busy, so the reclaimer is to drop the rest of it.
const WITHDRAWN: u64 = 1 << 62;
/// Bits 0..24 of a slot are the number of huge pages in its run, and bits 24..62 are the first of them.
const LEN_BITS: u32 = 24;

fn pack(run: Run) -> u64 {
    if run.is_empty() {
        0
    } else {
        ((run.start.0 / HUGE_PAGE) << LEN_BITS | (run.len() / HUGE_PAGE)) as u64
    }
}

fn unpack(bits: u64) -> Run {
    let bits = (bits & !(BUSY | WITHDRAWN)) as usize;
    Run::new(Page((bits >> LEN_BITS) * HUGE_PAGE), bits % (1 << LEN_BITS) * HUGE_PAGE)
}

#[repr(align(64))]
pub struct Follower {
    /// The latest runs that wait. An older one keeps its small pages.
    waiting: [AtomicU64; scaled(7, 1)],
    next: AtomicUsize,
}
blank!(Follower { waiting, next });

impl Follower {
    /// Has the caller's `huge_pages`, which are about to be handed out, wait for credit. The first few may
    /// have it already.
    pub fn enqueue(&self, huge_pages: Run) {
        let empty = self.waiting.iter().find(|slot| slot.load(Relaxed) == 0);
        let slot = empty
            .unwrap_or_else(|| &self.waiting[self.next.fetch_add(1, Relaxed) % self.waiting.len()]);
        let _ = slot
            .fetch_update(Relaxed, Relaxed, |bits| (bits & BUSY == 0).then_some(pack(huge_pages)));
    }

    /// Ends the wait of any run that overlaps the caller's `run`. Says whether the reclaimer is then
    /// certain to leave those pages alone.
    pub fn withdraw(&self, run: Run) -> bool {
        let overlaps = |bits| unpack(bits).start < run.end && run.start < unpack(bits).end;
        let is_busy = |bits| bits & BUSY != 0;
        let end = |bits| overlaps(bits).then_some(if is_busy(bits) { bits | WITHDRAWN } else { 0 });
        // Acquire pairs with `follow`, also where what it has left in the slot no longer overlaps.
        let ended =
            self.waiting.iter().filter_map(|slot| slot.fetch_update(Relaxed, Acquire, end).ok());
        ended.filter(|&bits| is_busy(bits)).count() == 0
    }

    /// Grants what credit there is to the runs that wait. Says whether it granted any, or `None` if
    /// none waits.
    pub fn follow(&self, memory: &Memory<impl Os>) -> Option<bool> {
        let runs = self.waiting.iter().filter(|slot| slot.load(Relaxed) != 0).count();
        let mut has_granted = false;
        for slot in &self.waiting {
            let mark = |bits| (bits != 0 && bits & BUSY == 0).then_some(bits | BUSY);
            if let Ok(bits) = slot.fetch_update(Relaxed, Relaxed, mark) {
                let (granted, rest) = advance(memory, unpack(bits), runs.max(1));
                has_granted |= granted;
                let unmark = |bits| Some(if bits & WITHDRAWN == 0 { pack(rest) } else { 0 });
                // Release pairs with `withdraw`.
                let _ = slot.fetch_update(Release, Relaxed, unmark);
            }
        }
        (runs > 0).then_some(has_granted)
    }

    /// For the child of a fork, to which the reclaimer did not come along.
    pub fn clear(&self) {
        self.waiting.iter().for_each(|slot| slot.store(0, Relaxed));
    }
}

/// Grants one of `shares` of the credit to the part of `run` that the program will write next. Says whether
/// it did, and what is still to be followed, which starts with the latest grants.
fn advance(memory: &Memory<impl Os>, run: Run, shares: usize) -> (bool, Run) {
    let (map, debt, os) = (memory.map(), memory.debt(), memory.os());
    let behind = prefix(run, |whole| {
        map.is_mapped(whole.start) && map.huge_page(whole.start).backing() == Backing::Huge
    });
    // Where the program has got there first, it has small pages for good.
    let passed = prefix(run.skip(behind.len()), |whole| {
        all_pages(os, whole.first(1), |presence| presence != Presence::Absent)
    });
    // The program may still be writing the last of those.
    let finished = passed.first(passed.len().saturating_sub(HUGE_PAGE));
    if is_filled_with_zeros(os, finished) {
        debt.cancel(behind, map);
    }
    let ahead = run.skip(behind.len() + passed.len());
    let granted = grant(memory, ahead, shares);
    let rest = match granted {
        None => Run::EMPTY,
        Some(granted) if granted.len() == ahead.len() => Run::EMPTY,
        Some(granted) if passed.is_empty() || finished.is_empty() && granted.is_empty() => run,
        Some(_) => ahead,
    };
    (granted.is_some_and(|granted| !granted.is_empty()), rest)
}

/// Advises as much of the start of `run` as its share of the credit covers. Fails if the block has been
/// freed or the advice is refused.
fn grant(memory: &Memory<impl Os>, run: Run, shares: usize) -> Option<Run> {
    let (map, debt) = (memory.map(), memory.debt());
    let count = debt.borrow(run.len() / HUGE_PAGE, map, memory.os());
    let granted = run.first(count.div_ceil(shares) * HUGE_PAGE);
    // Cold pages mean that the block has been freed. Those in a region that is too new for this thread
    // to see count as neither cold nor warm.
    let is_warm = || map.count(granted, |word| word.warm()) == granted.len();
    if granted.is_empty() || !is_warm() || !memory.advise_huge(granted) {
        debt.refund(count);
        return granted.is_empty().then_some(granted);
    }
    granted.cut(HUGE_PAGE).for_each(|whole| debt.mark(whole.start, map));
    // A purge since the look at the map has found no debt to cancel, and no write will pay it.
    debt.cancel_cold(granted, map);
    debt.refund(count - granted.len() / HUGE_PAGE);
    Some(granted)
}

/// A huge page that has been filled with zeros looks untouched, but small pages do not. So these show that
/// the program is clearing its block, and has written the huge pages before them.
fn is_filled_with_zeros(os: &impl Os, small: Run) -> bool {
    !small.is_empty()
        && os.data_probe()(small.start.addr()) == Some(false)
        && all_pages(os, small, |presence| presence == Presence::Own)
}

/// The huge pages at the start of `run` that pass `test`.
fn prefix(run: Run, test: impl Fn(Run) -> bool) -> Run {
    run.first(run.cut(HUGE_PAGE).take_while(|&whole| test(whole)).count() * HUGE_PAGE)
}

/// Whether the kernel says of each page of `run` something that passes `test`.
fn all_pages(os: &impl Os, run: Run, test: impl Fn(Presence) -> bool) -> bool {
    let mut all = true;
    os.scan(run.extent(), |_, presence| all &= test(presence)) && all
}
