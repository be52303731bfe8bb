//! Maps more addresses, each time directly behind the last if that is free.
//!
//! Nothing is reserved ahead, so the heap costs an address-space limit no more than it uses, and each
//! zone is still one range, in which any free neighbours join. Under such a limit it also unmaps free
//! huge pages, and fills those gaps first: new addresses would need new metadata, without end.

use core::mem;

use super::map::{Kind, Request, Zone};
use super::memory::Memory;
use super::run::{Claim, Page, Run};
use crate::geometry::{HUGE_PAGE, PAGE, REGION};
use crate::os::{Os, blank};
use crate::policy::tuning::MAP_STEP;
use crate::sync::{AtomicUsize, Relaxed};

/// In pages. The kernel decides who gets an address, so the figures are Relaxed.
pub struct AddressSpace {
    /// For each zone, the page at which a mapping would continue the last one, or zero.
    frontiers: [AtomicUsize; Zone::ALL.len()],
    /// What has been mapped at the frontiers, or is about to be.
    extent: AtomicUsize,
    /// The kernel's limit on addresses at the last look, or zero if there was none.
    limit: AtomicUsize,
    /// What is mapped apart, which is resident and not in the extent.
    apart: AtomicUsize,
}
blank!(AddressSpace { frontiers, extent, limit, apart });

impl AddressSpace {
    #[inline]
    pub fn limit(&self) -> Option<usize> {
        Some(self.limit.load(Relaxed)).filter(|&pages| pages != 0)
    }

    /// Asks the kernel for the limit, which the program can change at any time.
    pub fn look_at_limit(&self, os: &impl Os) -> Option<usize> {
        let limit = os.address_limit().map(|bytes| bytes.div_ceil(PAGE));
        if limit != self.limit() {
            self.limit.store(limit.unwrap_or(0), Relaxed);
        }
        limit
    }

    pub fn mapped(&self, memory: &Memory<impl Os>) -> usize {
        self.extent.load(Relaxed).saturating_sub(memory.map().vacated())
    }

    /// Records that a block that is mapped apart has gone from `old` pages to `new`.
    pub fn note_apart(&self, old: usize, new: usize) {
        self.apart.fetch_add(new.wrapping_sub(old), Relaxed);
    }

    /// Claims the lowest fit, mapping addresses until there is one.
    pub fn claim_or_grow(
        &self,
        memory: &Memory<impl Os>,
        request: Request,
        kind: Kind,
    ) -> Option<Claim> {
        let (map, mut may_unmap) = (memory.map(), kind == Kind::Any);
        loop {
            if let Some(claim) = map.claim_first(request, kind) {
                return Some(claim);
            }
            let frontier = self.frontier(request.zone);
            let spare =
                if kind == Kind::Any { map.free_before(frontier, request.pages) } else { 0 };
            let fit = request.first_from(Page(frontier.0 - spare));
            // Mapping all the way to a far alignment would cost metadata for every page of the gap.
            let is_near = Run::between(frontier, fit.start).len() <= request.pages.max(REGION);
            let missing = Run::between(frontier, fit.end).len().max(1);
            if fill_gap(memory, request)
                || is_near && self.extend(memory, request.zone, missing)
                || self.start_area(memory, request, frontier.0 == 0)
            {
                continue;
            }
            let thorough = Request { is_thorough: true, ..request };
            let last_resorts = [thorough, thorough.elsewhere()];
            if let Some(claim) = last_resorts.into_iter().find_map(|it| map.claim_first(it, kind)) {
                return Some(claim);
            }
            if !mem::take(&mut may_unmap) || !unmap_free(memory, usize::MAX) {
                return None;
            }
        }
    }

    /// Whether `run` looks free, after mapping what the heap has not mapped of it.
    pub fn make_available(&self, memory: &Memory<impl Os>, run: Run) -> bool {
        loop {
            let rest = run.skip(memory.map().free_prefix(run, Kind::Any).len());
            if rest.is_empty() {
                return true;
            }
            let grown = if rest.start == self.frontier(Zone::Large) {
                self.extend(memory, Zone::Large, rest.len())
            } else {
                let gap = gaps(memory, rest.outer(HUGE_PAGE))
                    .next()
                    .filter(|gap| gap.start == rest.start);
                gap.is_some_and(|gap| map_at(memory, gap, Zone::Large))
            };
            if !grown {
                return false;
            }
        }
    }

    fn frontier(&self, zone: Zone) -> Page {
        Page(self.frontiers[zone as usize].load(Relaxed))
    }

    /// Has `map` try a full step, and then no more than `pages`.
    ///
    /// What is mapped and cold counts towards the step, from the moment that a thread decides on it.
    /// So threads that all find the heap full do not each add a step.
    fn step(&self, memory: &Memory<impl Os>, pages: usize, map: impl Fn(usize) -> bool) -> bool {
        self.look_at_limit(memory.os());
        let least = pages.next_multiple_of(HUGE_PAGE);
        let resident = memory.resident().get().saturating_sub(self.apart.load(Relaxed));
        let accounted = resident + memory.map().vacated();
        let step = |extent: usize| {
            let ahead = MAP_STEP.of(resident).saturating_sub(extent.saturating_sub(accounted));
            least.max(ahead.next_multiple_of(HUGE_PAGE))
        };
        let (Ok(before) | Err(before)) =
            self.extent.fetch_update(Relaxed, Relaxed, |extent| Some(extent + step(extent)));
        let step = step(before);
        let mut sizes = (step > least).then_some(step).into_iter().chain([least]);
        let added = sizes.find(|&pages| map(pages)).unwrap_or(0);
        if added < step {
            self.extent.fetch_sub(step - added, Relaxed);
        }
        added > 0
    }

    /// Maps at least `pages` at the frontier of `zone`.
    fn extend(&self, memory: &Memory<impl Os>, zone: Zone, pages: usize) -> bool {
        self.step(memory, pages, |pages| {
            // The frontier moves first, so that threads that grow at once get neighbouring ranges.
            let advance = |page| (page != 0).then_some(page + pages);
            let Ok(start) = self.frontiers[zone as usize].fetch_update(Relaxed, Relaxed, advance)
            else {
                return false;
            };
            let run = Run::new(Page(start), pages);
            map_at(memory, run, zone) || self.retreat(zone, run, start)
        })
    }

    /// Maps room for `request` somewhere new, and grows its zone from there from now on.
    ///
    /// Of threads that race for a zone's `first` area, all but one go back to growing that one's.
    /// Areas lie far apart, and every search would have to cross the gaps.
    fn start_area(&self, memory: &Memory<impl Os>, request: Request, first: bool) -> bool {
        let Request { zone, align, .. } = request;
        self.step(memory, request.phase + request.pages, |pages| {
            let Some(addr) = memory.os().map(pages * PAGE, align.max(HUGE_PAGE) * PAGE) else {
                return false;
            };
            let run = Run::new(Page::containing(addr), pages);
            let replace = |old| (old == 0 || !first).then_some(run.end.0);
            let Ok(old) = self.frontiers[zone as usize].fetch_update(Relaxed, Relaxed, replace)
            else {
                // SAFETY: nobody else knows of the mapping.
                unsafe { memory.os().unmap(run.extent()) };
                self.extent.fetch_sub(pages, Relaxed);
                return true;
            };
            add(memory, run, zone) || self.retreat(zone, run, old)
        })
    }

    /// Moves the frontier back to `old` from behind `run`, unless another thread has moved it on.
    /// Returns `false`, as the outcome of the step that has failed.
    fn retreat(&self, zone: Zone, run: Run, old: usize) -> bool {
        let _ = self.frontiers[zone as usize].compare_exchange(run.end.0, old, Relaxed, Relaxed);
        false
    }
}

/// Unmaps about `pages` of free huge pages, and says whether there were any. That makes room for
/// metadata, for a run that the scattered ones could not hold, or for the program's own mappings.
#[cold]
pub fn unmap_free(memory: &Memory<impl Os>, pages: usize) -> bool {
    let mut unmapped = 0;
    while unmapped < pages && !memory.is_pinned() && memory.os().allows_release() {
        let most = (pages - unmapped).min(REGION).next_multiple_of(HUGE_PAGE);
        let Some(claim) = memory.map().claim_huge_pages(most, Kind::Any, None) else { break };
        if !memory.map().unfollow(claim.run()) || !memory.may_split() {
            memory.map().release(claim);
            break;
        }
        let run = claim.run();
        unmapped += run.len();
        // First, because once they are unmapped another thread may map them anew.
        memory.abandon(claim);
        // SAFETY: the pages were claimed, and are now nobody's.
        unsafe { memory.os().unmap(run.extent()) };
    }
    unmapped > 0
}

/// Maps afresh over cold free huge pages that moves and advice have cut into many mappings.
pub fn merge_mappings(memory: &Memory<impl Os>) {
    let map = memory.map();
    let free = map.regions().flat_map(|(_, used)| map.select(used, |word| word.free(Kind::Cold)));
    free.map(|run| run.inner(HUGE_PAGE))
        .filter(|&run| map.huge_pages(run).any(|page| page.is_patched()))
        .filter_map(|run| map.claim(run))
        .for_each(|claim| {
            if memory.map().unfollow(claim.run()) {
                memory.remap(claim)
            } else {
                map.release(claim)
            }
        });
}

/// Maps free pages again that the child of a fork has not inherited, because a library had marked
/// them `MADV_DONTFORK` and had yet to undo that.
pub fn restore_after_fork(memory: &Memory<impl Os>) {
    let (map, os) = (memory.map(), memory.os());
    let has_hole = |run: &Run| !run.is_empty() && !os.is_mapped(run.extent());
    let mapped = map.regions().flat_map(|(_, used)| map.select_huge(used, |page| page.is_mapped()));
    let free = mapped.filter(has_hole).flat_map(|run| map.select(run, |word| word.free(Kind::Any)));
    for run in free.map(|run| run.inner(memory.kernel_page())).filter(has_hole) {
        let Some(claim) = map.claim(run) else { continue };
        // SAFETY: the run is claimed. After a failure the claim lapses, and nobody has it.
        if unsafe { os.remap(run.extent()) } {
            memory.set_cold(run);
            map.release(claim);
        }
    }
}

/// The runs within `bounds` that the heap has unmapped.
fn gaps(memory: &Memory<impl Os>, bounds: Run) -> impl Iterator<Item = Run> {
    memory.map().select_huge(bounds, |page| page.is_vacated())
}

/// Maps room for `request` in the lowest gap that has it.
fn fill_gap(memory: &Memory<impl Os>, request: Request) -> bool {
    let fill = |fit: Run| map_at(memory, fit.outer(HUGE_PAGE), request.zone);
    memory.map().vacated() >= request.pages
        && gaps(memory, memory.map().bounds(request.zone))
            .filter_map(|gap| request.place(gap))
            .any(fill)
}

/// Of threads that try the same addresses, the kernel lets one have them.
fn map_at(memory: &Memory<impl Os>, run: Run, zone: Zone) -> bool {
    memory.os().map_at(run.extent()) && add(memory, run, zone)
}

/// Makes huge pages free that have just been mapped, or unmaps them for want of metadata.
fn add(memory: &Memory<impl Os>, run: Run, zone: Zone) -> bool {
    if memory.map().cover(run, zone, memory.os()).is_none() {
        // SAFETY: nobody else knows of the mapping.
        unsafe { memory.os().unmap(run.extent()) };
        return false;
    }
    memory.adopt(run);
    // SAFETY: as above.
    memory.map().release(unsafe { Claim::assume(run) });
    true
}
