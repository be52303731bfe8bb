//! Stream order: which lane may use memory after which mark, and at what price.

use core::ops::{Index, IndexMut};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::lane::{Key, Kind, Lane};
use super::mark::{LaneId, Mark};
use super::tuning::IDLE_JOINTS;
use crate::cuda::driver::{Event, Result, StreamRef};

/// What a lane must do before it uses memory. Cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Price {
    Nothing,
    /// Wait for an event, on the device.
    Wait,
    /// No event will do.
    Impossible,
}

#[derive(Debug)]
pub struct Order {
    lanes: Vec<Lane>,
    /// A tree, since most calls by pointer look here, and with few lanes it is faster than hashing.
    by_key: BTreeMap<Key, LaneId>,
    vacant: Vec<LaneId>,
    /// What each joint mark that is not done stands for.
    joints: HashMap<u64, Vec<Mark>>,
    sweep_joints_at: usize,
    /// The latest epoch of any lane.
    clock: u64,
}

impl Index<LaneId> for Order {
    type Output = Lane;

    #[inline]
    fn index(&self, id: LaneId) -> &Lane {
        &self.lanes[id.index()]
    }
}

impl IndexMut<LaneId> for Order {
    #[inline]
    fn index_mut(&mut self, id: LaneId) -> &mut Lane {
        &mut self.lanes[id.index()]
    }
}

impl Default for Order {
    fn default() -> Self {
        let lanes = vec![Lane::default(), Lane::default(), Lane::new(Kind::Foreign, None, 1)];
        let (by_key, vacant, joints) = Default::default();
        Self { lanes, by_key, vacant, joints, sweep_joints_at: IDLE_JOINTS, clock: 1 }
    }
}

impl Order {
    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// The number that the next lane will have.
    pub fn next_id(&self) -> LaneId {
        self.vacant.last().copied().unwrap_or(LaneId(self.lanes.len() as u32))
    }

    pub fn open(&mut self, kind: Kind, key: Option<Key>) -> LaneId {
        let (id, lane) = (self.next_id(), Lane::new(kind, key, self.tick()));
        match self.vacant.pop() {
            Some(_) => self[id] = lane,
            None => self.lanes.push(lane),
        }
        self.by_key.extend(key.map(|key| (key, id)));
        id
    }

    /// Forgets an idle lane whose shelf is empty.
    pub fn close(&mut self, id: LaneId) {
        let lane = core::mem::take(&mut self[id]);
        self[id].done = lane.epoch;
        if let Some(key) = lane.key.filter(|&key| self.find(key) == Some(id)) {
            self.by_key.remove(&key);
        }
        self.vacant.push(id);
    }

    pub fn find(&self, key: Key) -> Option<LaneId> {
        self.by_key.get(&key).copied()
    }

    /// Every lane that can have work, and some that are vacant.
    pub fn ids(&self) -> impl Iterator<Item = LaneId> + use<> {
        (LaneId::UNKNOWN.0..self.lanes.len() as u32).map(LaneId)
    }

    pub fn open_lanes(&self) -> usize {
        self.lanes.len() - self.vacant.len()
    }

    pub fn joints(&self) -> usize {
        self.joints.len()
    }

    /// Stands for the work that `lane` has been given so far.
    #[inline]
    pub fn mark(&mut self, lane: LaneId) -> Mark {
        let entry = &mut self[lane];
        entry.marked = entry.epoch;
        Mark { lane, epoch: entry.epoch }
    }

    /// One mark for all of `marks`.
    pub fn join(&mut self, mut marks: Vec<Mark>) -> Mark {
        marks.retain(|&mark| !self.is_done(mark));
        match marks[..] {
            [] => Mark::DONE,
            [only] => only,
            _ => {
                let epoch = self.tick();
                self.joints.insert(epoch, marks);
                Mark { lane: LaneId::JOINT, epoch }
            }
        }
    }

    /// Forgets the joint marks that are done.
    pub fn forget_done_joints(&mut self) {
        let lanes = &self.lanes;
        let pending = |mark: &Mark| mark.epoch > lanes[mark.lane.index()].done;
        self.joints.retain(|_, marks| marks.iter().any(pending));
    }

    /// The plainest mark that says what `mark` does, given what is complete.
    pub fn simplified(&self, mark: Mark) -> Mark {
        let mut pending = self.parts(&mark).iter().filter(|part| part.epoch > self[part.lane].done);
        match (pending.next(), pending.next()) {
            (None, _) => Mark::DONE,
            (Some(&only), None) => only,
            _ => mark,
        }
    }

    /// Forgets the joint marks that are not among the `marks` of free memory, if many have been made
    /// since the last time. A lane that waits for one and reuses the memory may never see it done.
    pub fn sweep_joints(&mut self, marks: impl Iterator<Item = Mark>) {
        if self.joints.len() > self.sweep_joints_at {
            let joints = marks.filter(|mark| mark.lane == LaneId::JOINT);
            self.joints = joints.filter_map(|mark| self.joints.remove_entry(&mark.epoch)).collect();
            self.sweep_joints_at = IDLE_JOINTS + 2 * self.joints.len();
        }
    }

    /// The marks of single lanes that `mark` stands for.
    fn parts<'a>(&'a self, mark: &'a Mark) -> &'a [Mark] {
        match mark.lane {
            LaneId::JOINT => self.joints.get(&mark.epoch).map_or(&[], Vec::as_slice),
            _ => core::slice::from_ref(mark),
        }
    }

    pub fn is_done(&self, mark: Mark) -> bool {
        self.parts(&mark).iter().all(|part| part.epoch <= self[part.lane].done)
    }

    /// What it takes for `user`'s later work to follow `mark`.
    pub fn price(&self, user: LaneId, mark: Mark) -> Price {
        let of = |part: &Mark| {
            let covers = |seen: &Mark| seen.lane == part.lane && seen.epoch >= part.epoch;
            let lane = &self[part.lane];
            if part.epoch <= lane.done || part.lane == user || self[user].awaited.iter().any(covers)
            {
                Price::Nothing
            } else if part.epoch <= lane.fenced() && !self[user].is_graph() {
                Price::Wait
            } else {
                Price::Impossible
            }
        };
        self.parts(&mark).iter().map(of).max().unwrap_or(Price::Nothing)
    }

    /// Has `user`, whose stream is `stream`, follow a mark that it can. Counts the waits in `waits`.
    pub fn follow(
        &mut self,
        user: LaneId,
        stream: StreamRef<'_>,
        mark: Mark,
        waits: &mut u64,
    ) -> Result<()> {
        let price = self.price(user, mark);
        assert_ne!(price, Price::Impossible);
        while let Some(&part) =
            self.parts(&mark).iter().find(|&&part| self.price(user, part) == Price::Wait)
        {
            let (event, epoch) = self[part.lane].fence_after(part.epoch).expect("it was fenced");
            stream.wait(event)?;
            *waits += 1;
            let awaited = &mut self[user].awaited;
            awaited.retain(|seen| seen.lane != part.lane);
            awaited.push(Mark { lane: part.lane, epoch });
        }
        Ok(())
    }

    /// Records an event for `lane`'s marks, if they lack one. `stream` is the lane's, and is not
    /// capturing.
    pub fn fence(&mut self, lane: LaneId, stream: StreamRef<'_>) -> Result<()> {
        if !self[lane].owes_fence() {
            return Ok(());
        }
        let next = self.tick();
        self[lane].fence(stream, next)
    }

    /// [`fence`](Self::fence), if the lane's stream is the pool's own and can take an event now.
    pub fn fence_own(&mut self, lane: LaneId) -> Result<()> {
        if let Kind::Own(queue) = &self[lane].kind
            && self[lane].owes_fence()
            // The legacy stream answers with an error while an event on it would break a capture.
            && !queue.stream().is_capturing()?
        {
            let queue = Arc::clone(queue);
            self.fence(lane, queue.stream())?;
        }
        Ok(())
    }

    /// Whether a capture that the pool has met may be under way.
    pub fn may_be_capturing(&self) -> bool {
        self.lanes.iter().any(Lane::may_be_capturing)
    }

    /// Notes that the pool has ended the capture with this id.
    pub fn end_capture(&mut self, capture: u64) {
        for lane in &mut self.lanes {
            lane.ended |= matches!(lane.key, Some(Key::Capture(id, _)) if id == capture);
        }
    }

    /// For a pool that is being dropped, whose own graphs are therefore gone. The driver may not have
    /// said so yet, but each launch marked its stream. Returns the lanes that this proves done.
    pub fn finish_own_graphs(&mut self) -> Vec<LaneId> {
        if self.lanes.iter().any(|lane| !lane.ended && lane.marked > lane.done) {
            return Vec::new();
        }
        let is_provable = |lane: &Lane| lane.ended && !lane.has_unseen_users;
        let lanes: Vec<_> = self.ids().filter(|&id| is_provable(&self[id])).collect();
        lanes.iter().for_each(|&id| self[id].done = self[id].epoch);
        lanes
    }

    /// The latest event of each lane that has one pending.
    pub fn last_events(&self) -> Vec<Arc<Event>> {
        let last = |lane: &Lane| Some(Arc::clone(lane.fence_after(lane.fenced())?.0));
        self.lanes.iter().filter_map(last).collect()
    }

    /// Ends the epochs that only the completion of all the device's work can prove, and returns their marks.
    pub fn end_epochs_that_await_device(&mut self) -> Vec<Mark> {
        let lanes: Vec<_> = self.ids().filter(|&id| self[id].awaits_device()).collect();
        let end = |lane| {
            let next = self.tick();
            Mark { lane, epoch: core::mem::replace(&mut self[lane].epoch, next) }
        };
        lanes.into_iter().map(end).collect()
    }
}
