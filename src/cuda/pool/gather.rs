//! Learning which lanes' work is complete, so that their memory can serve any.

use super::lane::{Kind, Lane};
use super::mark::{LaneId, Mark};
use super::state::State;
use super::tuning::IDLE_LANES;

impl State {
    /// Empties the caches, records the events that are owed, and learns what has completed, for every
    /// lane but `except`. Memory whose event fails stays with its lane until the next time.
    pub fn gather(&mut self, except: Option<LaneId>) {
        self.poll_device_events();
        for lane in self.order.ids().filter(|&lane| Some(lane) != except) {
            let finished = match &self.order[lane].kind {
                Kind::Own(queue) => queue.is_abandoned(),
                Kind::Foreign | Kind::Pointers(_) => {
                    lane != LaneId::UNKNOWN && self.order.open_lanes() > IDLE_LANES
                }
                Kind::Graph(life) => life.is_over(),
                Kind::Vacant => continue,
            };
            if finished || self.cache_of(lane).is_some_and(|cache| !cache.seems_empty()) {
                self.drain(lane, true);
            }
            let _ = self.order.fence_own(lane);
            self.poll(lane);
            if finished && self.order[lane].is_idle() {
                self.order.close(lane);
            }
        }
        self.settle(LaneId::JOINT);
        self.order.forget_done_joints();
        self.order.sweep_joints(
            self.pieces.free_on(LaneId::JOINT).filter_map(|id| self.pieces[id].mark()),
        );
    }

    /// Closes finished lanes, if many have been opened since the last time.
    pub fn sweep(&mut self) {
        if self.order.open_lanes() > self.sweep_at {
            self.gather(None);
            self.sweep_at = IDLE_LANES.max(2 * self.order.open_lanes());
        }
    }

    /// Lets the memory that is known by pointer change streams, once the device has done all that it has
    /// been given so far. It asks, and never waits: some of that work may not end until the host goes on.
    pub fn ask_after_device(&mut self) {
        let is_new = |lane: &Lane| lane.awaits_device() && lane.marked == lane.epoch;
        if self.order.ids().any(|lane| is_new(&self.order[lane])) && !self.order.may_be_capturing()
        {
            let Self { order, device_events, strangers, context, .. } = self;
            device_events.record(|| {
                let is_here =
                    |lane: &Lane| lane.context.map_or(strangers.is_empty(), |it| it == *context);
                let mut marks = order.end_epochs_that_await_device();
                marks.retain(|mark| is_here(&order[mark.lane]));
                marks
            });
            self.poll_device_events();
            self.settle(LaneId::JOINT);
        }
    }

    fn poll_device_events(&mut self) {
        while let Some(marks) = self.device_events.pop_complete() {
            self.complete(marks);
        }
    }

    /// Notes that the work of these marks is complete.
    pub fn complete(&mut self, marks: Vec<Mark>) {
        for Mark { lane, epoch } in marks {
            self.order[lane].done = self.order[lane].done.max(epoch);
            self.settle(lane);
        }
    }

    pub fn poll(&mut self, lane: LaneId) {
        if self.order[lane].poll() {
            self.settle(lane);
        }
    }

    pub fn settle(&mut self, lane: LaneId) {
        self.pieces.settle(lane, |mark| self.order.simplified(mark));
    }
}
