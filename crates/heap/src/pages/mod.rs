//! The page heap, which large blocks and spans both come from.
//!
//! | Part | Job |
//! |---|---|
//! | `map` | What is known about each page; finding and claiming runs |
//! | `memory` | Purging and advising pages, with `counters`, `debt`, `demand`, `follower` and `splits` |
//! | `address_space`, `apart` | Mapping and unmapping; blocks with a mapping of their own |
//! | `commit` | Putting memory behind a claimed run, with `mover` and `cgroup` |
//! | `prover`, `copy` | Finding the warm pages that were never touched, and leaving them so |

mod address_space;
mod apart;
mod cgroup;
mod commit;
mod copy;
mod counters;
mod debt;
mod demand;
mod follower;
mod map;
mod memory;
mod mover;
mod prover;
mod run;
mod splits;

use self::address_space::AddressSpace;
use self::apart::Apart;
use self::commit::{CommitError, Committer};
pub use self::commit::{Fill, Outlook};
pub use self::copy::copy_sparsely;
pub use self::demand::Demand;
pub use self::map::{Entry, HugePage, Kind, PageMap, Region, Request, SearchCursor, Summary, Zone};
pub use self::memory::Memory;
use self::prover::{Prover, has_unproven};
pub use self::run::{Claim, Page, Run, coalesce};
use crate::geometry::{HUGE_PAGE, MIB, PAGE};
use crate::os::{Blank, Extent, Os};
use crate::policy::tuning::CONFINED_IDLE_ONE_IN;

pub struct PageHeap<O> {
    memory: Memory<O>,
    addresses: AddressSpace,
    apart: Apart,
    committer: Committer,
    prover: Prover,
}

impl<O: Os> PageHeap<O> {
    pub fn new(os: O) -> Self {
        Self {
            memory: Memory::new(os),
            addresses: Blank::blank(),
            apart: Blank::blank(),
            committer: Blank::blank(),
            prover: Blank::blank(),
        }
    }

    #[inline]
    pub fn memory(&self) -> &Memory<O> {
        &self.memory
    }

    #[inline]
    pub fn map(&self) -> &PageMap {
        self.memory.map()
    }

    #[inline]
    pub fn os(&self) -> &O {
        self.memory.os()
    }

    #[inline]
    pub fn addresses(&self) -> &AddressSpace {
        &self.addresses
    }

    #[inline]
    pub fn apart(&self) -> &Apart {
        &self.apart
    }

    #[inline]
    pub fn committer(&self) -> &Committer {
        &self.committer
    }

    /// Whether one block of `pages` could be had at all, by the limit and by the kernel's policy.
    pub fn could_grant(&self, pages: usize) -> bool {
        /// No machine refuses a request for being this large.
        const MODEST: usize = 64 * MIB / PAGE;
        pages <= self.memory.limit().get().min(Entry::MAX_PAGES)
            && (pages <= MODEST || self.os().grants(pages * PAGE))
    }

    /// Takes a run that is warm already, from its own zone if it can.
    pub fn take_warm(&self, request: Request, fill: Fill) -> Option<Claim> {
        let claim = |request| self.map().claim_first(request, Kind::Warm);
        let claim = claim(request).or_else(|| claim(request.elsewhere()))?;
        self.commit(claim, fill, request.cursor).ok()
    }

    /// Takes the lowest run, mapping, moving and faulting as it needs. A sparse one takes cold pages,
    /// and leaves the warm ones to runs that need not purge them.
    pub fn take_any(&self, request: Request, fill: Fill) -> Option<Claim> {
        loop {
            let claim = |kind| self.addresses.claim_or_grow(&self.memory, request, kind);
            // Where freed pages never turn cold, the heap would grow with each such run.
            let cold = (fill.wants_cold() && self.memory.can_purge()).then(|| claim(Kind::Cold));
            match self.commit(cold.flatten().or_else(|| claim(Kind::Any))?, fill, request.cursor) {
                Ok(claim) => return Some(claim),
                Err(CommitError::OverLimit) => return None,
                Err(CommitError::PagesLost) => {}
            }
        }
    }

    /// Whether `run` looks free, after mapping what the heap has not mapped of it.
    pub fn make_available(&self, run: Run) -> bool {
        self.addresses.make_available(&self.memory, run)
    }

    /// Takes exactly `run`, for a large block to grow into.
    pub fn take_at(&self, run: Run) -> Option<Claim> {
        self.commit(self.map().claim(run)?, Fill::Anything, None).ok()
    }

    #[inline]
    fn commit(
        &self,
        claim: Claim,
        fill: Fill,
        cursor: Option<&SearchCursor>,
    ) -> Result<Claim, CommitError> {
        match fill {
            Fill::Anything => {}
            Fill::ColdZeros(_) => _ = self.memory.purge(&claim),
            Fill::Zeros | Fill::BulkZeros => self.prover.settle(&self.memory, &claim),
        }
        if self.map().cold_pages(claim.run()) > 0 {
            return self.committer.commit(&self.memory, claim, fill, cursor);
        }
        // SAFETY: the run is claimed.
        unsafe { fill.apply(self.os(), claim.run().extent()) };
        Ok(claim)
    }

    /// Whether some of `run` may never have been touched, so that writing zeros could cost memory.
    #[inline]
    pub fn is_unproven(&self, run: Run) -> bool {
        has_unproven(&self.memory, run)
    }

    /// Makes a large block's pages free, and cold if the program never touched them.
    #[inline(never)]
    pub fn release_block(&self, block: Claim) {
        self.map().set_entries(block.run().first(1), Entry::None);
        if self.is_unproven(block.run()) {
            self.map().unfollow(block.run());
            self.prover.try_settle(&self.memory, &block, self.addresses.mapped(&self.memory));
        }
        self.memory.release(block);
    }

    pub fn can_move(&self) -> bool {
        self.committer.mover().is_enabled(&self.memory)
    }

    /// Gives the block whose bytes are `data` a run of `pages` elsewhere, moving its whole huge pages
    /// and copying only the ends. It keeps its offset, and the alignment `align` in pages.
    ///
    /// The old run stays the caller's. After `None` it still holds the bytes.
    ///
    /// # Safety
    ///
    /// `data` lies in a run that the caller owns, and starts in its first page.
    pub unsafe fn relocate(&self, data: Extent, pages: usize, align: usize) -> Option<Claim> {
        let (start, movable, align) =
            (Page::containing(data.addr), movable(data), align.max(HUGE_PAGE));
        let request =
            Request { phase: start.0 % align, ..Request::exactly(pages, align, Zone::Large) };
        let claim = self.addresses.claim_or_grow(&self.memory, request, Kind::Cold)?;
        let new_start = claim.run().start;
        let target = Run::new(new_start + (movable.start - start), movable.len());

        // Whatever can fail cleanly comes before the bytes start to move.
        let (head, middle, tail) = claim.isolate(target);
        let claim = match [head, tail].map(|end| self.commit(end, Fill::Anything, None)) {
            [Ok(head), Ok(tail)] => head.join(middle).join(tail),
            ends => {
                ends.into_iter()
                    .flatten()
                    .chain([middle])
                    .for_each(|part| self.memory.release(part));
                return None;
            }
        };
        // SAFETY: the caller's contract, and the new run is claimed.
        unsafe {
            let claim =
                self.committer.mover().move_block(&self.memory, movable, claim, target.start)?;
            for (addr, end) in
                [(data.addr, movable.start.addr()), (movable.end.addr(), data.addr + data.len)]
            {
                copy_sparsely(
                    &self.memory,
                    Extent { addr, len: end - addr },
                    addr - start.addr() + new_start.addr(),
                );
            }
            Some(claim)
        }
    }

    /// Whether a block of `pages`, aligned to `align` pages, is to be mapped apart.
    #[inline]
    pub fn belongs_apart(&self, pages: usize, align: usize) -> bool {
        self.addresses.limit().is_some_and(|limit| {
            Apart::suits(pages, limit)
                && align <= self.memory.kernel_page()
                && !self.memory.is_pinned()
        })
    }

    /// Gives the block `old`, or a new one that reads as zeros, a mapping of its own of at least `pages`.
    /// After `None` it is as it was.
    ///
    /// # Safety
    ///
    /// `old` was mapped apart, and is the caller's.
    pub unsafe fn map_apart(&self, old: Option<Run>, pages: usize) -> Option<Run> {
        let (before, after) =
            (old.map_or(0, Run::len), pages.next_multiple_of(self.memory.kernel_page()));
        let added = after.saturating_sub(before);
        self.apart.replace(old, || {
            (after <= Apart::MAX_PAGES && self.committer.make_room(&self.memory, added))
                .then_some(())?;
            let addr = match old {
                // SAFETY: the caller's contract.
                Some(old) => unsafe { self.os().resize(old.extent(), after * PAGE) },
                None => self.os().map_apart(after * PAGE),
            };
            let now = addr.map_or(before, |_| after);
            self.memory.resident().settle(0, before + added - now);
            self.addresses.note_apart(before, now);
            Some(Run::new(Page::containing(addr?), after))
        })
    }

    /// # Safety
    ///
    /// `block` was mapped apart, is the caller's, and is not used again.
    pub unsafe fn unmap_apart(&self, block: Run) {
        // First, because another block may get the address as soon as it is unmapped.
        self.apart.replace(Some(block), || Some(Run::EMPTY));
        // SAFETY: the caller's contract.
        unsafe { self.os().unmap(block.extent()) };
        self.memory.resident().settle(0, block.len());
        self.addresses.note_apart(block.len(), 0);
    }

    /// The lower of the system's limits on memory and on addresses, if there is any.
    #[inline]
    pub fn system_limit(&self) -> Option<usize> {
        self.addresses.limit().into_iter().chain(self.committer.cgroup().limit()).min()
    }

    /// Whether addresses are limited, and the heap has enough of them to be in the way.
    pub fn crowds_addresses(&self) -> bool {
        let share = self.addresses.limit().map(|limit| limit / CONFINED_IDLE_ONE_IN);
        share.is_some_and(|share| self.addresses.mapped(&self.memory) >= share)
    }

    /// Unmaps about `pages` of free huge pages, and says whether there were any.
    pub fn unmap_free(&self, pages: usize) -> bool {
        address_space::unmap_free(&self.memory, pages)
    }

    pub fn merge_mappings(&self) {
        address_space::merge_mappings(&self.memory);
    }

    /// The reclaimer's share of learning what the program writes.
    pub fn review(&self, may_open_files: bool) {
        self.prover.renew();
        if may_open_files {
            self.memory.debt().audit(self.map(), self.os(), |_| false);
        }
    }

    /// See [`Follower::follow`](follower::Follower::follow).
    pub fn follow_writes(&self) -> Option<bool> {
        self.memory.follower().follow(&self.memory)
    }

    /// For the child of a fork. Until it lets go of the free pages, each write to them by the parent
    /// makes a copy. It also starts out as a small program again, so that a worker gets no huge page.
    pub fn after_fork(&self) {
        self.committer.after_fork();
        self.map().unfollow_all();
        address_space::restore_after_fork(&self.memory);
        self.memory.purge_idle(usize::MAX);
    }
}

/// The whole huge pages within `data`.
pub fn movable(data: Extent) -> Run {
    Run::between(Page(data.addr.div_ceil(PAGE)), Page::containing(data.addr + data.len))
        .inner(HUGE_PAGE)
}
