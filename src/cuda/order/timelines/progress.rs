//! Learning how far the timelines' work has got.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Resolved, Timelines};
use crate::cuda::driver::{Context, Event, Result};
use crate::cuda::order::sync_point::{SyncPoint, TimelineId};
use crate::cuda::order::timeline::{Kind, Timeline};

/// What the host waits for, without the device's lock, so that every sync point that can be is complete.
pub struct HostWait {
    events: Vec<Arc<Event>>,
    /// The sync points that have no event, and the ordinals of the devices that their work may be on.
    unproven: Vec<SyncPoint>,
    devices: BTreeSet<u16>,
}

impl HostWait {
    /// Blocks, and returns the sync points that the wait itself has proved. A poll finds the rest.
    ///
    /// The only wait that a full device allows breaks captures, so it is skipped if one `may_be_capturing`.
    pub fn wait(self, may_be_capturing: impl Fn(u16) -> bool) -> Vec<SyncPoint> {
        self.events.iter().for_each(|event| _ = event.synchronize());
        let is_proven = self.devices.iter().all(|&ordinal| {
            Context::open(ordinal).is_ok_and(|device| {
                device.synchronize_beside_captures().is_ok()
                    || !may_be_capturing(ordinal) && device.synchronize().is_ok()
            })
        });
        if is_proven { self.unproven } else { Vec::new() }
    }
}

impl Timelines {
    /// Records an event on a stream that is not capturing, if its timeline's sync points lack one.
    pub fn record_event(&mut self, on: Resolved<'_>) -> Result<()> {
        if !self[on.timeline].lacks_event() {
            return Ok(());
        }
        let next = self.tick();
        self.all[on.timeline.index()].record(on.stream, next, &self.spare_events)
    }

    /// [`record_event`](Self::record_event), if the pool owns the stream and it can take an event now.
    pub fn record_if_owned(&mut self, timeline: TimelineId) -> Result<()> {
        if let Some(state) = self[timeline].owned()
            && self[timeline].lacks_event()
            // The legacy stream answers with an error while an event on it would break a capture.
            && !state.stream().is_capturing()?
        {
            let state = Arc::clone(state);
            self.record_event(Resolved { timeline, stream: state.stream() })?;
        }
        Ok(())
    }

    /// Ends a call that may have taken a sync point on a foreign stream, which cannot be called later. If
    /// the event fails, the stream's next call records one.
    #[inline]
    pub fn record_if_foreign(&mut self, on: Resolved<'_>) {
        if matches!(self[on.timeline].kind(), Kind::Foreign) {
            let _ = self.record_event(on);
        }
    }

    /// Queries the timeline's events, and says whether more of its work is now known to be complete.
    pub fn poll(&mut self, timeline: TimelineId) -> bool {
        self.all[timeline.index()].poll(&self.spare_events)
    }

    /// Notes that the work before `point`, which is no join, is complete.
    pub fn complete(&mut self, point: SyncPoint) {
        self[point.timeline].complete(point.epoch);
    }

    /// Whether an event on the whole device could complete a sync point that `user` cannot follow now.
    pub fn others_await_device(&self, user: TimelineId) -> bool {
        self.ids().any(|id| id != user && self[id].awaits_device())
    }

    /// Records an event on the whole device, if it may and that would cover something new. Says whether
    /// there may be more to [poll](Self::poll_device).
    pub fn record_device_event(&mut self) -> bool {
        let is_new = |it: &Timeline| it.awaits_device() && it.is_open_epoch_named();
        if !self.all.iter().any(is_new) || self.all.iter().any(Timeline::may_be_capturing) {
            return false;
        }
        if let Some(event) = self.device_events.record(&self.spare_events) {
            let mut points = self.end_epochs_that_await_device();
            points.retain(|point| match self[point.timeline].context() {
                Some(context) => context == self.context,
                None => self.peers.is_empty(),
            });
            self.device_events.push(event, points);
        }
        true
    }

    /// The sync points of the oldest event on the whole device, if that is complete.
    pub fn poll_device(&mut self) -> Option<Vec<SyncPoint>> {
        self.device_events.pop_complete(&self.spare_events)
    }

    /// Ends the epochs that only the completion of all the device's work can prove, and returns them.
    fn end_epochs_that_await_device(&mut self) -> Vec<SyncPoint> {
        let mut ended = Vec::new();
        for (timeline, id) in self.all.iter_mut().zip(0..).filter(|(it, _)| it.awaits_device()) {
            self.clock += 1;
            ended.push(SyncPoint {
                timeline: TimelineId(id),
                epoch: timeline.end_epoch(self.clock),
            });
        }
        ended
    }

    /// Prepares to wait for all the work that there is a sync point for. `granted` has the other devices that
    /// can reach the memory, whose streams may be among its unseen users.
    pub fn host_wait(&mut self, granted: &[u16]) -> HostWait {
        let last = |it: &Timeline| Some(Arc::clone(&it.event_after(it.last_recorded())?.1));
        let events = self.all.iter().filter_map(last).collect();
        let (unproven, mut devices) = (self.end_epochs_that_await_device(), BTreeSet::new());
        for timeline in unproven.iter().map(|point| &self[point.timeline]) {
            devices.insert(timeline.context().unwrap_or(self.context).ordinal());
            if timeline.context().is_none() {
                devices.extend(self.peers.iter().map(|peer| peer.ordinal()));
            }
            if timeline.context().is_none() || timeline.has_unseen_users() {
                devices.extend(granted);
            }
        }
        HostWait { events, unproven, devices }
    }

    /// Whether a capture that has been announced, or seen on a foreign stream, may be under way.
    pub fn may_be_capturing(&self) -> bool {
        self.device_events.is_in_capture() || self.all.iter().any(Timeline::may_be_capturing)
    }

    /// Notes that a framework's capture is about to begin, or has ended.
    pub fn announce_capture(&mut self, begins: bool) {
        self.device_events.announce_capture(begins);
    }

    /// Notes that the pool has ended the capture with this id.
    pub fn end_capture(&mut self, capture: u64) {
        self.all.iter_mut().for_each(|it| it.end_capture(capture));
    }

    /// For a pool that is being dropped, whose own graphs are therefore gone. The driver may not have said
    /// so yet, but each launch took a sync point on its stream. Returns the timelines that this completes.
    pub fn finish_own_graphs(&mut self) -> Vec<TimelineId> {
        if self.all.iter().any(|it| !it.is_own_graph() && it.is_pending()) {
            return Vec::new();
        }
        self.ids().filter(|&id| self[id].finish_own_graph()).collect()
    }
}
