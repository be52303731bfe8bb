//! Putting memory behind more addresses: idle memory from elsewhere first, then the device's.

use super::AddressSpace;
use crate::cuda::order::{Resolved, ReuseCost, SyncPoint, TimelineId, Timelines};
use crate::cuda::pool::blocks::{Run, Status};
use crate::cuda::pool::cache::BlockId;
use crate::cuda::pool::memory::MapError;
use crate::cuda::pool::policy::{self, Demand, IdleHandle, Zone};
use crate::storage::Error;

/// Where a block can go once a hole is filled.
struct Site {
    hole: BlockId,
    /// How much of the hole, from its start.
    missing: usize,
    /// The hole with the free memory on either side, which must stay where it is. Its first block keeps
    /// its id when what follows merges with it.
    run: Run,
}

/// New memory goes on the free list of the timeline that asked, to merge with its neighbours there. A
/// graph would keep it for life.
fn point_for_new_memory(timelines: &mut Timelines, user: TimelineId) -> SyncPoint {
    if timelines[user].is_graph() { SyncPoint::DONE } else { timelines.sync_point(user) }
}

impl AddressSpace {
    /// Makes a run that meets `demand` in the pool's range, and returns its first block. After a failure,
    /// what was mapped is free.
    pub fn grow(
        &mut self,
        timelines: &mut Timelines,
        user: Resolved<'_>,
        demand: Demand,
    ) -> Result<BlockId, Error> {
        self.unmap_vacated(timelines, demand.pressure.scan());
        let find = |most| self.find_site(timelines, user.timeline, demand, most);
        let site = find(demand.pressure.scan()).or_else(|| find(usize::MAX));
        let site = site.ok_or_else(|| self.memory.shortage(demand.size))?;
        let (supply, hole) = (self.memory.supply(), self.blocks[site.hole]);
        let missing = hole.size.min(site.missing + policy::growth_margin(demand, supply));
        let mut moving = Vec::new();
        if policy::moves_idle_memory(demand, supply, missing) {
            let idle = self.idle_handles(timelines, user.timeline, demand, site.run);
            moving = policy::handles_to_move(idle, missing, hole.size);
        }

        let fresh = missing.saturating_sub(moving.iter().map(IdleHandle::size).sum());
        let ledger = self.memory.ledger();
        let admitted = ledger.admit(fresh, self.memory.capacity());
        let _growing = admitted.ok_or_else(|| self.memory.shortage(demand.size))?;
        let each = policy::handle_size(demand, supply);
        let sizes = (0..fresh).step_by(each).map(|done| each.min(fresh - done));
        let handles = self.memory.create(sizes, demand.size)?;

        let mut at = hole.start;
        for idle in moving {
            self.move_handle(timelines, user, &idle, at)?;
            at += idle.size() as u64;
        }
        for handle in handles {
            let size = handle.size();
            // SAFETY: `at` is in the site's hole, which has room for every handle that was chosen.
            let mapped = unsafe { self.memory.map_new(at, handle) };
            self.fill_hole(at, size, mapped, point_for_new_memory(timelines, user.timeline))?;
            at += size as u64;
        }
        Ok(site.run.first)
    }

    /// Grows a pool that has no range, by a free block of at least `size` bytes.
    pub fn add_segment(&mut self, size: usize) -> Result<BlockId, Error> {
        let (start, whole) = self.memory.add_segment(size)?;
        Ok(self.blocks.add(Zone::of(size), start, whole, Status::Free(SyncPoint::DONE)))
    }

    /// The site that lacks the least, among the `most` latest holes.
    fn find_site(
        &self,
        timelines: &Timelines,
        user: TimelineId,
        Demand { size, budget, .. }: Demand,
        most: usize,
    ) -> Option<Site> {
        let granule = self.memory.supply().granule;
        let sites = self.blocks.holes(Zone::of(size)).take(most).filter_map(|hole| {
            let run = self.blocks.chain().run_around(hole, |it| timelines.cost(user, it) <= budget);
            let before = (self.blocks[hole].start - run.start) as usize;
            let missing = size.saturating_sub(before).next_multiple_of(granule);
            let missing = missing.min(self.blocks[hole].size);
            (run.size >= size).then_some(Site { hole, missing, run })
        });
        sites.min_by_key(|site| (site.missing, site.run.start))
    }

    /// The handles outside `site` that `user` could have.
    fn idle_handles(
        &self,
        timelines: &Timelines,
        user: TimelineId,
        demand: Demand,
        site: Run,
    ) -> Vec<IdleHandle> {
        // A graph's memory stays at its addresses, even while the capture could reuse it.
        let cost = |point| match timelines[user].is_graph() {
            true if timelines.is_done(point) => ReuseCost::Nothing,
            true => ReuseCost::Impossible,
            false => timelines.cost(user, point),
        };
        let usable = |point| cost(point) <= demand.budget;
        let runs = Zone::ALL.map(|zone| self.blocks.runs(zone, demand.pressure.scan(), usable));
        let mut idle = Vec::new();
        for run in runs.into_iter().flatten() {
            let mappings = self.memory.mappings_in(run.range());
            idle.extend(mappings.filter(|it| !site.range().contains(&it.start)).map(|addresses| {
                let points = self.blocks.chain().sync_points(run.first, addresses.clone());
                let cost = points.map(cost).max().expect("blocks cover the handle");
                IdleHandle { addresses, cost, run: run.size }
            }));
        }
        idle
    }

    /// Maps an idle handle at `to`, where a hole starts. Work may still be using the old addresses, so
    /// those stay mapped until it is complete.
    fn move_handle(
        &mut self,
        timelines: &mut Timelines,
        user: Resolved<'_>,
        idle: &IdleHandle,
        to: u64,
    ) -> Result<(), Error> {
        let from = || idle.addresses.clone();
        let first = self.blocks.candidates().find(|&id| self.blocks[id].holds(from().start));
        let first = first.expect("the handle is idle");
        self.follow(timelines, user, first, from())?;
        let is_done =
            self.blocks.chain().sync_points(first, from()).all(|it| timelines.is_done(it));
        let point = point_for_new_memory(timelines, user.timeline);
        // SAFETY: `to` is in the site's hole, which has room for every handle that was chosen.
        let mapped = unsafe { self.memory.map_again(from().start, to) };
        if mapped.is_ok() {
            let old = self.blocks.take_range(first, from());
            self.vacate(old, if is_done { SyncPoint::DONE } else { point });
            self.moves += 1;
        }
        self.fill_hole(to, idle.size(), mapped, point)
    }

    /// Enters the outcome of mapping `size` bytes at `start`, where a hole starts.
    fn fill_hole(
        &mut self,
        start: u64,
        size: usize,
        mapped: Result<(), MapError>,
        point: SyncPoint,
    ) -> Result<(), Error> {
        let zone = if self.small_addresses.contains(&start) { Zone::Small } else { Zone::Large };
        let hole = self.blocks.holes(zone).find(|&id| self.blocks[id].start == start);
        let hole = hole.expect("a hole starts there");
        let Err(MapError { error, still_mapped }) = mapped else {
            self.blocks.take(hole, size);
            self.blocks.put(hole, Status::Free(point));
            return Ok(());
        };
        if still_mapped {
            self.blocks.take(hole, size);
            self.vacate(hole, SyncPoint::DONE);
        }
        Err(error.into_storage(self.memory.context().device(), size))
    }

    fn vacate(&mut self, id: BlockId, point: SyncPoint) {
        self.blocks.put(id, Status::Vacated(point));
        self.vacated.push_back(id);
    }
}
