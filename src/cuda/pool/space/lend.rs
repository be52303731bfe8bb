//! Serving a large block from idle memory that is scattered, through a [stitch](super::stitches).

use core::cmp::Reverse;
use core::ops::Range;

use super::AddressSpace;
use super::stitches::Stitch;
use crate::cuda::order::{Resolved, SyncPoint, TimelineId, Timelines};
use crate::cuda::pool::blocks::{Run, Status};
use crate::cuda::pool::cache::BlockId;
use crate::cuda::pool::policy::{self, Demand, IdleHandle, Zone};
use crate::storage::Error;

/// Runs of free memory that one request could have, in address order.
pub struct UsableRuns(Vec<Run>);

impl UsableRuns {
    fn holding(&self, part: &Range<u64>) -> Option<Run> {
        let run = *self.0[..self.0.partition_point(|run| run.start <= part.start)].last()?;
        (part.end <= run.range().end).then_some(run)
    }
}

impl AddressSpace {
    /// The runs in `zones` that may hold a whole handle, and that `user` can afford.
    pub(super) fn usable_runs(
        &self,
        timelines: &Timelines,
        user: TimelineId,
        demand: Demand,
        zones: &[Zone],
    ) -> UsableRuns {
        let usable = |point| timelines.cost(user, point) <= demand.budget;
        let each =
            zones.iter().flat_map(|&zone| self.blocks.runs(zone, demand.pressure.scan(), usable));
        let mut runs = Vec::from_iter(each);
        runs.sort_unstable_by_key(|run| run.start);
        UsableRuns(runs)
    }

    /// The handles that lie wholly in `runs`.
    pub(super) fn idle_handles(
        &self,
        timelines: &Timelines,
        user: TimelineId,
        runs: &UsableRuns,
    ) -> Vec<IdleHandle> {
        let mut idle = Vec::new();
        for run in &runs.0 {
            idle.extend(self.memory.mappings_in(run.range()).map(|addresses| {
                let points = self.blocks.chain().sync_points(run.first, addresses.clone());
                let cost = points.map(|point| timelines.cost(user, point)).max();
                let cost = cost.expect("blocks cover the handle");
                IdleHandle { addresses, zone: self.blocks[run.first].zone, cost, run: run.size }
            }));
        }
        idle
    }

    /// A stitch that is mapped already, and whose memory is all in `runs`.
    pub(super) fn find_stitch(&mut self, demand: Demand, runs: &UsableRuns) -> Option<Stitch> {
        let is_usable = |part| runs.holding(&part).is_some();
        self.stitches.take_idle(demand.size, demand.pressure.scan(), is_usable)
    }

    /// Addresses for a new stitch of `len` bytes.
    fn room_for_stitch(
        &mut self,
        timelines: &Timelines,
        demand: Demand,
        len: usize,
    ) -> Result<Option<Range<u64>>, Error> {
        let room = self.stitches.find_room(len).or_else(|| {
            self.stitches.discard_idle(|it| timelines.is_done(it.last_use()));
            self.unmap_discarded_stitches();
            self.stitches.find_room(len)
        });
        if room.is_some() || !policy::reserves_addresses(demand) {
            return Ok(room);
        }
        let device = self.memory.context().device();
        self.memory
            .reserve_outside(len)
            .map(Some)
            .map_err(|it| it.into_storage(device, demand.size))
    }

    /// Maps a new stitch that meets `demand`. `None` if there are not enough handles or addresses.
    pub(super) fn map_stitch(
        &mut self,
        timelines: &Timelines,
        idle: Vec<IdleHandle>,
        demand: Demand,
    ) -> Result<Option<Stitch>, Error> {
        let Some(handles) = policy::handles_to_stitch(idle, demand.size) else {
            return Ok(None);
        };
        let len = handles.iter().map(|handle| (handle.end - handle.start) as usize).sum();
        let Some(addresses) = self.room_for_stitch(timelines, demand, len)? else {
            return Ok(None);
        };
        let stitch = Stitch::new(addresses, handles);
        let mapped = stitch.aliases().try_for_each(|(home, at)| {
            // SAFETY: the stitch has just been given these addresses.
            unsafe { self.memory.add_alias(home, at) }.map(|()| self.moves += 1)
        });
        let Err(failure) = mapped else {
            return Ok(Some(stitch));
        };
        self.stitches.discard(stitch);
        self.unmap_discarded_stitches();
        Err(failure.error.into_storage(self.memory.context().device(), demand.size))
    }

    /// Allocates `size` bytes at the start of `stitch`, whose memory is all in `runs`.
    pub(super) fn take_stitched(
        &mut self,
        timelines: &mut Timelines,
        user: Resolved<'_>,
        stitch: Stitch,
        runs: &UsableRuns,
        size: usize,
    ) -> Result<BlockId, Error> {
        // Highest first: the first block of a run then keeps its id until it is taken itself.
        let mut parts = Vec::from_iter(stitch.parts(size));
        parts.sort_unstable_by_key(|part| Reverse(part.start));
        parts.dedup_by(|lower, higher| {
            let is_joined =
                lower.end == higher.start && runs.holding(&(lower.start..higher.end)).is_some();
            if is_joined {
                higher.start = lower.start;
            }
            is_joined
        });
        let first = |part: &Range<u64>| runs.holding(part).expect("the memory is free").first;
        let follow = |part| self.follow(timelines, user, first(part), Range::clone(part));
        if let Err(error) = parts.iter().try_for_each(follow) {
            self.stitches.keep_idle(stitch);
            return Err(error);
        }
        let lenders = Vec::from_iter(parts.into_iter().map(|part| {
            let id = self.blocks.take_range(first(&part), part);
            self.blocks.put(id, Status::Lent);
            id
        }));
        let id = self.blocks.add(Zone::Large, stitch.start(), size, Status::Allocated);
        self.stitches.begin_serving(id, stitch, lenders);
        Ok(id)
    }

    /// Frees a block of a stitch: its memory is free again at its own addresses, after `point`.
    #[cold]
    pub(super) fn free_stitched(&mut self, id: BlockId, point: SyncPoint) {
        for lender in self.stitches.end_serving(id, point) {
            self.blocks.put(lender, Status::Free(point));
        }
        self.blocks.remove(id);
    }
}
