//! Spare events.

use crossbeam_queue::ArrayQueue;

use crate::cuda::driver::{Context, Event, Result, StreamRef};

/// Enough for the events that a few dozen streams have pending.
const SPARES: usize = 256;

/// One device's events that nothing waits on, kept because making one costs as much as recording it.
/// Any thread may use it, with no lock. A forked child must not.
#[derive(Debug)]
pub struct EventPool {
    context: Context,
    spare: ArrayQueue<Event>,
}

impl EventPool {
    pub fn new(context: Context) -> Self {
        Self { context, spare: ArrayQueue::new(SPARES) }
    }

    pub fn context(&self) -> Context {
        self.context
    }

    /// An event to record in `context`.
    pub fn take(&self, context: Context) -> Result<Event> {
        let spare = (context == self.context).then(|| self.spare.pop()).flatten();
        spare.map_or_else(|| Event::new(context), Ok)
    }

    /// An event behind the work that `stream` has now.
    pub fn record(&self, stream: StreamRef<'_>) -> Result<Event> {
        let event = self.take(stream.context())?;
        event.record(stream).map(|()| event)
    }

    /// Keeps `event`, unless it is another device's or there are enough.
    pub fn recycle(&self, event: Event) {
        if event.context() == self.context {
            let _ = self.spare.push(event);
        }
    }
}
