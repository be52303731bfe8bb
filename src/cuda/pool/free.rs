//! Freeing a tracked block, behind all of its users.

use super::Shared;
use super::mark::{LaneId, Mark};
use super::resolve::driver_stream;
use super::state::State;
use super::tickets::PieceId;
use super::users::User;
use crate::storage::{Error, Stream};

impl Shared {
    /// Frees a block that was made on `home`, which is not given if it must not be called. It returns
    /// the block's users, to be dropped without the lock.
    pub fn free_tracked(&self, state: &mut State, id: PieceId, home: Option<&Stream>) -> Vec<User> {
        if !self.tickets.get(id).is_tracked() {
            state.track(id, self.tickets.get(id).lane(), None);
        }
        let users = state.records.remove(&id).unwrap_or_default();
        let mut marks: Vec<_> = users.iter().map(|user| state.order.mark(user.lane)).collect();
        // A stream may have begun or ended a capture since it first used the block.
        let others =
            users.iter().filter_map(|user| user.stream.as_ref()).filter(|&s| Some(s) != home);
        for stream in others.chain(home) {
            let now = self.mark_current_lane(state, stream, &mut marks);
            let fed = users.iter().filter(|user| user.stream.as_ref().or(home) == Some(stream));
            if hides_real_work(state, now, fed.map(|user| user.lane)) {
                let outside = self.lane_outside_capture(state, stream);
                marks.push(state.order.mark(outside));
            }
        }
        users.iter().for_each(|user| state.untrack(user));
        let mark = state.order.join(marks);
        state.release(id, mark);
        users
    }

    /// Adds a mark for the lane that `stream` feeds now, and returns that lane if it can be told.
    fn mark_current_lane(
        &self,
        state: &mut State,
        stream: &Stream,
        marks: &mut Vec<Mark>,
    ) -> Option<LaneId> {
        match self.visit(state, stream) {
            Ok(visit) => {
                marks.retain(|earlier| earlier.lane != visit.lane);
                marks.push(state.order.mark(visit.lane));
                state.leave(visit);
                Some(visit.lane)
            }
            // Its capture has failed, and will never be a graph.
            Err(Error::Unsupported(_)) => None,
            // The driver would say nothing, as in a host callback: it may be in any capture.
            Err(_) => {
                for lane in state.order.ids() {
                    if state.order[lane].may_be_capturing() {
                        marks.push(state.order.mark(lane));
                    }
                }
                None
            }
        }
    }

    /// The lane of `stream`'s real work, as far as can be told without the driver.
    fn lane_outside_capture(&self, state: &State, stream: &Stream) -> LaneId {
        let stream = driver_stream(self.context, stream).ok();
        let is_its = |&lane: &LaneId| {
            state.order[lane].queue().is_some_and(|it| Some(it.stream()) == stream)
        };
        state.order.ids().find(is_its).unwrap_or(LaneId::UNKNOWN)
    }
}

/// Whether a stream may have real work on a block that no mark covers: it has `fed` the block only in
/// captures, one of those has ended, and the lane that it feeds `now` is not its real one either.
fn hides_real_work(
    state: &State,
    now: Option<LaneId>,
    mut fed: impl Iterator<Item = LaneId> + Clone,
) -> bool {
    let is_graph = |lane: LaneId| state.order[lane].is_graph();
    now.is_none_or(is_graph) && fed.clone().all(is_graph) && fed.any(|lane| Some(lane) != now)
}
