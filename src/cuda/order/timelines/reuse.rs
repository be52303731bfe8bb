//! Ordering one timeline's later work after a sync point.

use super::{Resolved, ReuseCost, Timelines};
use crate::cuda::driver::Result;
use crate::cuda::order::sync_point::{SyncPoint, TimelineId};

impl Timelines {
    /// What it takes for the later work of `user` to follow `point`.
    pub fn cost(&self, user: TimelineId, point: SyncPoint) -> ReuseCost {
        let of = |part: SyncPoint| {
            if part.timeline == user || self[user].has_awaited(part) {
                ReuseCost::Nothing
            } else if part.epoch <= self[part.timeline].last_recorded() && !self[user].is_graph() {
                ReuseCost::Wait
            } else {
                ReuseCost::Impossible
            }
        };
        self.pending_parts(&point).map(of).max().unwrap_or(ReuseCost::Nothing)
    }

    /// Has `user` follow `point`, at a cost that is not impossible. Counts the waits in `waits`.
    pub fn follow(&mut self, user: Resolved<'_>, point: SyncPoint, waits: &mut u64) -> Result<()> {
        assert_ne!(self.cost(user.timeline, point), ReuseCost::Impossible);
        let needs_wait = |this: &Self, part| this.cost(user.timeline, part) == ReuseCost::Wait;
        while let Some(&part) = self.joins.parts(&point).iter().find(|&&it| needs_wait(self, it)) {
            let recorded = self[part.timeline].event_after(part.epoch);
            let &(epoch, ref event) = recorded.expect("the cost says that there is an event");
            user.stream.wait(event)?;
            *waits += 1;
            self[user.timeline].note_awaited(SyncPoint { epoch, ..part });
        }
        Ok(())
    }
}
