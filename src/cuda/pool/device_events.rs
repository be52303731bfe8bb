//! Events that stand for all the work that a device has been given, on whichever streams.
//!
//! Recording one breaks any capture that is under way, and the driver has no way to ask whether one is.
//! So none is recorded unless a framework has undertaken to announce its captures.

use std::collections::VecDeque;

use super::mark::Mark;
use super::tuning::FENCES;
use crate::cuda::driver::{Context, Event};

#[derive(Debug)]
pub struct DeviceEvents {
    context: Context,
    /// Oldest first, each with the marks that it proves complete.
    pending: VecDeque<(Event, Vec<Mark>)>,
    /// How many announced captures are under way.
    pub captures: usize,
    /// A record has failed: the driver is too old, or something captures unannounced.
    is_refused: bool,
}

impl DeviceEvents {
    pub fn new(context: Context) -> Self {
        Self { context, pending: VecDeque::new(), captures: 0, is_refused: false }
    }

    /// Records an event if it may, and then calls `marks` for what that covers.
    pub fn record(&mut self, marks: impl FnOnce() -> Vec<Mark>) {
        if self.captures > 0 || self.is_refused || self.pending.len() == FENCES {
            return;
        }
        if let Ok(event) = Event::new(self.context) {
            match event.record_context() {
                Ok(()) => self.pending.push_back((event, marks())),
                Err(_) => self.is_refused = true,
            }
        }
    }

    /// The marks of the oldest event, if it is complete. A failed query is not completion.
    pub fn pop_complete(&mut self) -> Option<Vec<Mark>> {
        self.pending.front().filter(|(event, _)| event.is_complete() == Ok(true))?;
        self.pending.pop_front().map(|(_, marks)| marks)
    }
}
