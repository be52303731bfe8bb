//! Learning which lanes' work is complete, so that their memory can serve any.

use super::lane::Kind;
use super::mark::LaneId;
use super::state::State;
use super::tuning::IDLE_LANES;

impl State {
    /// Empties the caches, records the events that are owed, and learns what has completed, for every
    /// lane but `except`. Memory whose event fails stays with its lane until the next time.
    pub fn gather(&mut self, except: Option<LaneId>) {
        for lane in self.order.ids().filter(|&lane| Some(lane) != except) {
            let finished = match &self.order[lane].kind {
                Kind::Own(queue) => queue.is_abandoned(),
                Kind::Foreign => lane != LaneId::UNKNOWN && self.order.open_lanes() > IDLE_LANES,
                Kind::Graph(life) => life.is_over(),
                Kind::Vacant => continue,
            };
            if finished || self.order[lane].queue().is_some_and(|q| !q.cache.seems_empty()) {
                self.drain(lane, true);
            }
            let _ = self.order.fence_own(lane);
            self.poll(lane);
            if finished && self.order[lane].is_idle() {
                self.order.close(lane);
            }
        }
        self.order.sweep_joints(self.pieces.free().filter_map(|id| self.pieces[id].mark()));
        if self.order.poll_joints() {
            self.settle(LaneId::JOINT);
        }
    }

    /// Closes finished lanes, if many have been opened since the last time.
    pub fn sweep(&mut self) {
        if self.order.open_lanes() > self.sweep_at {
            self.gather(None);
            self.sweep_at = IDLE_LANES.max(2 * self.order.open_lanes());
        }
    }

    pub fn poll(&mut self, lane: LaneId) {
        if self.order[lane].poll() {
            self.settle(lane);
        }
    }

    pub fn settle(&mut self, lane: LaneId) {
        self.pieces.settle(lane, |mark| self.order.is_done(mark));
    }
}
