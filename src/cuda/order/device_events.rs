//! Events that stand for all the work that a device has been given, on whichever streams.
//!
//! Recording one breaks any capture that is under way, and the driver has no way to ask whether one is.
//! So none is recorded unless a framework has undertaken to announce its captures.

use std::collections::VecDeque;

use super::event_pool::EventPool;
use super::sync_point::SyncPoint;
use super::timeline::PENDING_EVENTS;
use crate::cuda::driver::Event;

#[derive(Debug, Default)]
pub struct DeviceEvents {
    /// Oldest first, each with the sync points that it proves complete.
    pending: VecDeque<(Event, Vec<SyncPoint>)>,
    /// How many announced captures are under way.
    captures: usize,
    /// A record has failed: the driver is too old, or something captures unannounced.
    is_refused: bool,
}

impl DeviceEvents {
    pub fn announce_capture(&mut self, begins: bool) {
        self.captures = self.captures.saturating_add_signed(if begins { 1 } else { -1 });
    }

    pub fn is_in_capture(&self) -> bool {
        self.captures > 0
    }

    /// Records an event if it may, for the caller to [`push`](Self::push).
    pub fn record(&mut self, spare: &EventPool) -> Option<Event> {
        if self.is_in_capture() || self.is_refused || self.pending.len() == PENDING_EVENTS {
            return None;
        }
        let event = spare.take(spare.context()).ok()?;
        self.is_refused = event.record_context().is_err();
        (!self.is_refused).then_some(event)
    }

    pub fn push(&mut self, event: Event, covered: Vec<SyncPoint>) {
        self.pending.push_back((event, covered));
    }

    /// The sync points of the oldest event, if it is complete.
    pub fn pop_complete(&mut self, spare: &EventPool) -> Option<Vec<SyncPoint>> {
        self.pending.front().filter(|(event, _)| event.is_complete() == Ok(true))?;
        let (event, covered) = self.pending.pop_front()?;
        spare.recycle(event);
        Some(covered)
    }
}
