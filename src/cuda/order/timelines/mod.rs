//! All the timelines of one pool.
//!
//! The invariant: a sync point is reported complete only once an event, the end of its graph, or the end of
//! all the device's work has shown it. One clock numbers the epochs of every timeline, and a timeline is
//! closed only when it is idle, so an old sync point is complete on whichever timeline has its id now.
//!
//! This file opens and closes timelines, `reuse` orders one after another, and `progress` learns what has
//! completed.

mod progress;
mod reuse;

use core::cell::Cell;
use core::ops::{Index, IndexMut};
use std::collections::BTreeMap;
use std::sync::Arc;

pub use progress::HostWait;

use super::device_events::DeviceEvents;
use super::event_pool::EventPool;
use super::joins::Joins;
use super::key::Key;
use super::resolve::is_legacy;
use super::stream::{StreamHandle, StreamOwner, StreamState};
use super::sync_point::{SyncPoint, TimelineId};
use super::timeline::{Kind, Timeline};
use crate::cuda::driver::{Context, StreamRef};
use crate::storage::Stream;

/// What a timeline must do before it uses some memory. Cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReuseCost {
    Nothing,
    /// Wait for an event, on the device.
    Wait,
    /// No event will do.
    Impossible,
}

/// One call's stream, and the timeline that its work is on now.
#[derive(Clone, Copy, Debug)]
pub struct Resolved<'a> {
    pub timeline: TimelineId,
    pub stream: StreamRef<'a>,
}

#[derive(Debug)]
pub struct Timelines {
    context: Context,
    /// The other devices whose streams have had timelines.
    peers: Vec<Context>,
    all: Vec<Timeline>,
    by_key: BTreeMap<Key, TimelineId>,
    /// The last that was found by key: calls come in runs on one stream.
    recent: Cell<Option<(Key, TimelineId)>>,
    vacant: Vec<TimelineId>,
    /// The latest epoch of any timeline or join.
    clock: u64,
    joins: Joins,
    device_events: DeviceEvents,
    spare_events: EventPool,
}

impl Index<TimelineId> for Timelines {
    type Output = Timeline;

    #[inline]
    fn index(&self, id: TimelineId) -> &Timeline {
        &self.all[id.index()]
    }
}

impl IndexMut<TimelineId> for Timelines {
    #[inline]
    fn index_mut(&mut self, id: TimelineId) -> &mut Timeline {
        &mut self.all[id.index()]
    }
}

impl Timelines {
    /// Only the timelines that [`TimelineId`] names.
    pub fn new(context: Context) -> Self {
        let legacy = StreamState::new(StreamOwner::Legacy(context), TimelineId::LEGACY);
        let unknown = Timeline::new(Kind::Foreign, None, None, 1);
        let legacy = Timeline::new(Kind::Owned(Arc::new(legacy)), None, None, 2);
        let all = vec![Timeline::default(), Timeline::default(), unknown, legacy];
        let (peers, by_key, recent, vacant, joins, device_events) = Default::default();
        let spare_events = EventPool::new(context);
        Self {
            context,
            peers,
            all,
            by_key,
            recent,
            vacant,
            clock: 2,
            joins,
            device_events,
            spare_events,
        }
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    /// Every timeline that can have work, and some that are vacant.
    pub fn ids(&self) -> impl Iterator<Item = TimelineId> + use<> {
        (TimelineId::UNKNOWN.0..self.all.len() as u32).map(TimelineId)
    }

    pub fn open_count(&self) -> usize {
        self.all.len() - self.vacant.len()
    }

    pub fn join_count(&self) -> usize {
        self.joins.len()
    }

    #[inline]
    pub fn find(&self, key: Key) -> Option<TimelineId> {
        if let Some((_, id)) = self.recent.get().filter(|(recent, _)| *recent == key) {
            return Some(id);
        }
        self.by_key.get(&key).copied().inspect(|&id| self.recent.set(Some((key, id))))
    }

    /// Resolves a stream that these timelines keep alive, unless it is capturing. It makes no driver call.
    #[inline]
    pub fn find_owned<'a>(&self, stream: &'a Stream) -> Option<Resolved<'a>> {
        if stream.as_raw().is_some_and(is_legacy) {
            let stream = StreamRef::legacy(self.context);
            return Some(Resolved { timeline: TimelineId::LEGACY, stream });
        }
        let state = StreamHandle::of(stream)?.state();
        let is_ours = Arc::ptr_eq(self.all.get(state.timeline().index())?.owned()?, state);
        (is_ours && !state.is_capturing())
            .then(|| Resolved { timeline: state.timeline(), stream: state.stream() })
    }

    /// A new timeline, for a stream that was made in `context`.
    pub fn open(&mut self, kind: Kind, key: Key, context: Option<Context>) -> TimelineId {
        self.peers.extend(context.filter(|it| *it != self.context && !self.peers.contains(it)));
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.all.push(Timeline::default());
            TimelineId(self.all.len() as u32 - 1)
        });
        self[id] = Timeline::new(kind, Some(key), context, self.tick());
        self.by_key.insert(key, id);
        self.recent.take();
        id
    }

    /// Keeps the stream with this key alive. One that was foreign until now keeps its timeline, which its
    /// blocks' use sets name.
    pub fn adopt(&mut self, owner: StreamOwner, key: Key) -> Arc<StreamState> {
        let known = self.find(key).filter(|&id| self[id].owned().is_none());
        let id = known.unwrap_or_else(|| self.open(Kind::Foreign, key, None));
        let state = Arc::new(StreamState::new(owner, id));
        self[id].adopt(Arc::clone(&state));
        state
    }

    /// Forgets an idle timeline.
    pub fn close(&mut self, id: TimelineId) {
        if let Some(key) = self[id].key().filter(|&key| self.find(key) == Some(id)) {
            self.by_key.remove(&key);
            self.recent.take();
        }
        self[id].close();
        self.vacant.push(id);
    }

    /// Stands for the work that `timeline` has been given so far.
    #[inline]
    pub fn sync_point(&mut self, timeline: TimelineId) -> SyncPoint {
        SyncPoint { timeline, epoch: self[timeline].name_epoch() }
    }

    /// Whether `point` could have come from these timelines. For checks.
    pub fn has_issued(&self, point: SyncPoint) -> bool {
        point.timeline == TimelineId::JOINED || self[point.timeline].has_named(point.epoch)
    }

    /// One sync point for all of `points`.
    pub fn join(&mut self, mut points: Vec<SyncPoint>) -> SyncPoint {
        points.retain(|&point| !self.is_done(point));
        match points[..] {
            [] => SyncPoint::DONE,
            [only] => only,
            _ => {
                let epoch = self.tick();
                self.joins.insert(epoch, points)
            }
        }
    }

    /// Forgets joins that no longer matter. `in_use` has those that free memory bears.
    pub fn prune_joins(&mut self, in_use: impl Iterator<Item = SyncPoint>) {
        self.joins.prune(|part| self.all[part.timeline.index()].is_done(part.epoch), in_use);
    }

    fn pending_parts<'a>(&'a self, point: &'a SyncPoint) -> impl Iterator<Item = SyncPoint> {
        let parts = self.joins.parts(point).iter().copied();
        parts.filter(|part| !self[part.timeline].is_done(part.epoch))
    }

    /// Whether the work before `point` is known to be complete.
    pub fn is_done(&self, point: SyncPoint) -> bool {
        self.pending_parts(&point).next().is_none()
    }

    /// The plainest sync point that says what `point` does, given what is complete.
    pub fn simplified(&self, point: SyncPoint) -> SyncPoint {
        let mut pending = self.pending_parts(&point);
        match (pending.next(), pending.next()) {
            (None, _) => SyncPoint::DONE,
            (Some(only), None) => only,
            _ => point,
        }
    }
}
