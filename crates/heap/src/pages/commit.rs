//! Turns a claimed run into one that can be handed out: counted as warm, and zeroed if asked.
//!
//! Cold pages get their memory, in order of preference, from idle huge pages moved under them, from
//! huge faults, or from small ones.

use super::cgroup::Cgroup;
use super::counters::GrowthClock;
use super::map::{Kind, PageMap, SearchCursor};
use super::memory::Memory;
use super::mover::Mover;
use super::run::{Claim, Run, coalesce};
use crate::geometry::HUGE_PAGE;
use crate::huge_pages::HugePages;
use crate::os::{Backing, Extent, Os, blank};
use crate::policy::huge_pages::is_large_enough;
use crate::sync::{AtomicU8, AtomicUsize, Relaxed};

/// What a run must hold when it is handed out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fill {
    Anything,
    /// Zeros, in pages that will probably be written.
    Zeros,
    /// The same, among more than the CPU's cache holds.
    BulkZeros,
    /// Zeros, in pages that should cost nothing until they are written.
    ColdZeros(Outlook),
}

/// How much of a big zeroed block the program is likely to write, which decides its huge pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outlook {
    /// It gets them if the program is seen filling it.
    Unknown,
    /// It gets none.
    Sparse,
    /// It gets them on credit, as any other block does.
    Dense,
}

impl Fill {
    /// Whether the run's pages must be left untouched, which takes cold ones.
    #[inline]
    pub fn wants_cold(self) -> bool {
        matches!(self, Self::ColdZeros(_))
    }

    /// # Safety
    ///
    /// The caller owns `extent`.
    #[inline]
    pub unsafe fn apply(self, os: &impl Os, extent: Extent) {
        // SAFETY: the caller's contract.
        unsafe {
            match self {
                Self::Anything => {}
                Self::BulkZeros => os.zero_in_bulk(extent),
                Self::Zeros | Self::ColdZeros(_) => os.zero(extent),
            }
        }
    }
}

/// Why a run could not be committed. It is free again.
pub enum CommitError {
    OverLimit,
    /// A failed move took some of its pages. Another run may do.
    PagesLost,
}

/// What puts memory behind cold pages.
pub struct Committer {
    mover: Mover,
    cgroup: Cgroup,
    clock: GrowthClock,
    huge_pages: AtomicU8,
    /// The pages of bloat that threads are purging now. Nobody waits on it, and it only steers.
    shedding: AtomicUsize,
}
blank!(Committer { mover, cgroup, clock, huge_pages, shedding });

impl Committer {
    pub fn mover(&self) -> &Mover {
        &self.mover
    }

    #[inline]
    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    pub fn clock(&self) -> &GrowthClock {
        &self.clock
    }

    pub fn set_huge_pages(&self, when: HugePages) {
        self.huge_pages.store(when as u8, Relaxed);
    }

    pub fn is(&self, when: HugePages) -> bool {
        self.huge_pages.load(Relaxed) == when as u8
    }

    /// Commits a run that has cold pages.
    #[cold]
    pub fn commit(
        &self,
        memory: &Memory<impl Os>,
        mut claim: Claim,
        fill: Fill,
        cursor: Option<&SearchCursor>,
    ) -> Result<Claim, CommitError> {
        let (map, run) = (memory.map(), claim.run());
        let outlook = if let Fill::ColdZeros(outlook) = fill { outlook } else { Outlook::Dense };
        let is_followed = self.is(HugePages::Auto) && is_large_enough(self.clock.get() + run.len());
        let wants_huge = outlook == Outlook::Dense && (is_followed || self.is(HugePages::Always));
        let (footprint, cold) = (memory.footprint(), map.cold_pages(run));
        let plan = footprint.plan(run.len(), cold);
        let moves = !fill.wants_cold()
            && self.mover.is_enabled(memory)
            && footprint.excess(cold + 2 * HUGE_PAGE, plan.slack) > 0;
        if moves || wants_huge {
            claim = widen(map, claim);
        }
        if moves {
            claim = self
                .mover
                .move_idle_into(memory, claim, plan.slack, cursor)
                .ok_or(CommitError::PagesLost)?;
        }
        memory.purge_idle(plan.purge);

        // The rest of a huge page turns resident with the run, so the limit must have room for it.
        let has_room =
            memory.resident().get() + map.cold_pages(claim.run()) <= memory.limit().get();
        let eligible = if !wants_huge {
            Run::EMPTY
        } else if has_room {
            claim.run()
        } else {
            run
        };
        let (huge, denied) = self.choose_backing(memory, run, eligible.inner(HUGE_PAGE));
        let used = run.cover(huge);

        if !self.make_room(memory, map.cold_pages(used)) {
            memory.debt().cancel_cold(huge, map);
            memory.release(claim);
            return Err(CommitError::OverLimit);
        }
        if fill != Fill::Anything {
            // Unproven pages have just been moved here. Clearing an untouched one would fault it in.
            let unproven = map.select(run, |word| word.unproven()).flat_map(|part| part.cut(1));
            // SAFETY: the run is claimed.
            let stale = unproven.filter(|page| !unsafe { memory.os().is_zero(page.extent()) });
            for dirty in map.select(run, |word| word.warm() & !word.unproven()).chain(stale) {
                // SAFETY: as above.
                unsafe { fill.apply(memory.os(), dirty.extent()) };
            }
        }
        set_warm(map, used);
        if is_followed && outlook != Outlook::Sparse {
            for page in map.huge_pages(huge).chain(map.huge_pages(denied)) {
                page.set_doubted(outlook == Outlook::Unknown);
                page.follow();
            }
            if !denied.is_empty() {
                memory.follower().hint(denied.start);
                memory.demand().urge();
            }
        }
        let (before, claim, after) = claim.isolate(run);
        map.release(before);
        map.release(after);
        Ok(claim)
    }

    /// Advises each huge page of `run` that is all cold: as huge if it is among the `eligible` and can
    /// be had on credit, and otherwise as small. Returns a run that covers the huge ones, and one that
    /// covers the others.
    ///
    /// It advises whatever the map says, since the program's own advice outlives its blocks.
    fn choose_backing(&self, memory: &Memory<impl Os>, run: Run, eligible: Run) -> (Run, Run) {
        let (map, debt) = (memory.map(), memory.debt());
        let on_credit = self.is(HugePages::Auto);
        let wanted = all_cold(map, eligible).count();
        let mut left =
            if on_credit && wanted > 0 { debt.borrow(wanted, map, memory.os()) } else { wanted };
        // Where the credit is short, the huge page that the run's end shares with free pages still gets some,
        // after one is set aside for its start. The follower grants only huge pages that are all warm.
        let shared = Run::between(run.end.floor(HUGE_PAGE).max(eligible.start), eligible.end);
        let shared = if 1 < left && left < wanted { shared } else { shared.first(0) };
        let [last, huge] = [shared, eligible.first(eligible.len() - shared.len())]
            .map(|within| grant(memory, within, &mut left, on_credit));
        debt.refund(if on_credit { left } else { 0 });
        let others = all_cold(map, run.outer(HUGE_PAGE))
            .filter(|whole| !huge.contains(whole.start) && *whole != last);
        let mut denied = Run::EMPTY;
        for small in coalesce(others) {
            map.unfollow(small);
            memory.advise_small(small);
            denied = denied.cover(small);
        }
        (huge.cover(last), denied)
    }

    /// Charges for `pages` that are about to be faulted in, first giving up idle ones if the heap is
    /// bloated, near its cgroup's limit or at its own. Says whether it could.
    pub fn make_room(&self, memory: &Memory<impl Os>, pages: usize) -> bool {
        if pages == 0 {
            return true;
        }
        self.shed_bloat(memory, memory.footprint().bloat(pages));
        let has_room = memory.charge(pages);
        if has_room {
            self.clock.advance(pages);
            self.cgroup.make_room(memory, pages);
        }
        has_room
    }

    /// Purges the part of `bloat` that no other thread is purging already. If each thread that saw it purged all
    /// of it, they would leave the heap short, and fault the pages in again.
    fn shed_bloat(&self, memory: &Memory<impl Os>, bloat: usize) {
        let take_on = |shedding| (bloat > shedding).then_some(bloat);
        if let Ok(by_others) = self.shedding.fetch_update(Relaxed, Relaxed, take_on) {
            memory.purge_idle(bloat - by_others);
            self.shedding.fetch_sub(bloat - by_others, Relaxed);
        }
    }

    /// For the child of a fork, to which the other threads did not come along.
    pub fn after_fork(&self) {
        self.mover.after_fork();
        self.clock.restart();
        self.shedding.store(0, Relaxed);
    }

    /// Counts the purged pages of a span that the caller holds as warm again, and says how many they
    /// are, if the limit has room.
    #[cold]
    pub fn recommit(&self, memory: &Memory<impl Os>, span: Run) -> Option<usize> {
        let cold = memory.map().cold_pages(span);
        self.make_room(memory, cold).then(|| {
            self.choose_backing(memory, span, Run::EMPTY);
            set_warm(memory.map(), span);
            cold
        })
    }
}

/// Each huge page of `within` that is all cold.
fn all_cold(map: &PageMap, within: Run) -> impl Iterator<Item = Run> {
    within.cut(HUGE_PAGE).filter(|&whole| map.cold_pages(whole) == HUGE_PAGE)
}

/// Advises as many of those as huge as are `left`, counts them off, and returns a run that covers them.
fn grant(memory: &Memory<impl Os>, within: Run, left: &mut usize, on_credit: bool) -> Run {
    let (map, mut huge) = (memory.map(), Run::EMPTY);
    for stretch in coalesce(all_cold(map, within)) {
        let granted = stretch.first(*left * HUGE_PAGE);
        if granted.is_empty()
            || !map.unfollow(granted)
            || !memory.try_advise(granted, Backing::Huge)
        {
            break;
        }
        if on_credit {
            granted.cut(HUGE_PAGE).for_each(|whole| memory.debt().mark(whole.start, map));
        }
        *left -= granted.len() / HUGE_PAGE;
        huge = huge.cover(granted);
    }
    huge
}

/// Marks the cold pages of `run` warm. Those in huge pages count as debt, and the others as unproven.
fn set_warm(map: &PageMap, run: Run) {
    for piece in map.select(run, |word| word.cold()).flat_map(|cold| cold.cut(HUGE_PAGE)) {
        if map.huge_page(piece.start).backing() == Backing::Small {
            map.set_unproven(piece, true);
        }
    }
    map.set_warm(run);
}

/// Adds the rest of the huge pages at each end of `claim`, where those are all free and cold.
fn widen(map: &PageMap, mut claim: Claim) -> Claim {
    let (run, whole) = (claim.run(), claim.run().outer(HUGE_PAGE));
    let claim_rest = |rest: Run| {
        let is_cold = !rest.is_empty() && map.cold_pages(rest.outer(HUGE_PAGE)) == HUGE_PAGE;
        (is_cold && map.free_prefix(rest, Kind::Any) == rest).then(|| map.claim(rest))?
    };
    if let Some(before) = claim_rest(Run::between(whole.start, run.start)) {
        claim = before.join(claim);
    }
    if let Some(after) = claim_rest(Run::between(run.end, whole.end)) {
        claim = claim.join(after);
    }
    claim
}
