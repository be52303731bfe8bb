//! From the stream that a caller names to the timeline that its work is on.

use std::sync::Arc;

use super::Placer;
use crate::cuda::driver::{Capture, StreamRef};
use crate::cuda::order::{
    Key, Kind, Resolved, StreamName, StreamOwner, StreamState, TimelineId, context_of,
    driver_stream,
};
use crate::cuda::pool::cache::{Cache, Drain};
use crate::storage::{Error, Stream};

impl Placer {
    /// The timeline that `stream` feeds now. A call that takes a sync point on it ends with
    /// [`record_if_foreign`](crate::cuda::order::Timelines::record_if_foreign).
    #[inline]
    pub fn resolve<'a>(&mut self, stream: &'a Stream) -> Result<Resolved<'a>, Error> {
        match self.timelines.find_owned(stream) {
            Some(owned) => Ok(owned),
            None => self.identify(driver_stream(self.memory().context(), stream)?),
        }
    }

    /// [`resolve`](Self::resolve), by asking the driver.
    pub fn identify<'a>(&mut self, stream: StreamRef<'a>) -> Result<Resolved<'a>, Error> {
        // First, since asking a capturing stream for its id destroys the capture.
        let key = match stream.capture()? {
            None => Key::Stream(stream.id()?),
            Some(Capture { id: Some(id) }) => Key::Capture(id, StreamName::of(stream)),
            Some(_) => return Err(Error::Unsupported("using a stream whose capture has failed")),
        };
        self.resolve_by_key(key, stream)
    }

    /// The timeline with this key, which is opened if it is new.
    #[inline]
    pub fn resolve_by_key<'a>(
        &mut self,
        key: Key,
        stream: StreamRef<'a>,
    ) -> Result<Resolved<'a>, Error> {
        let timeline = match self.timelines.find(key) {
            Some(timeline) => timeline,
            None => self.open(key, stream)?,
        };
        let context = self.timelines[timeline].context().unwrap_or(stream.context());
        Ok(Resolved { timeline, stream: stream.in_context(context) })
    }

    #[cold]
    fn open(&mut self, key: Key, stream: StreamRef<'_>) -> Result<TimelineId, Error> {
        self.sweep();
        let ours = self.memory().context();
        let (kind, context, cache) = match key {
            Key::Stream(_) => (Kind::Foreign, context_of(stream)?, None),
            Key::Capture(..) => (Kind::Graph(stream.graph_life()?), stream.context(), None),
            Key::Pointers(home) => {
                (Kind::Pointers, ours, Some(self.shared_caches.of(home).clone()))
            }
        };
        if !self.memory().is_open_to(context.ordinal()) && context.can_access(ours)? {
            self.memory_mut().open_to(context.ordinal())?;
        }
        let timeline = self.timelines.open(kind, key, Some(context));
        self.open_account(timeline, cache);
        Ok(timeline)
    }

    /// Makes the stream with this key one of the pool's own, whose freed blocks go to `cache`.
    pub fn adopt(&mut self, owner: StreamOwner, key: Key, cache: Arc<Cache>) -> Arc<StreamState> {
        self.sweep();
        let state = self.timelines.adopt(owner, key);
        self.open_account(state.timeline(), Some(cache));
        state
    }

    /// Gets `stream` ready to capture. It takes no event until the capture ends, so one is recorded now,
    /// behind all that it has freed: that memory can then serve meanwhile.
    pub fn prepare_capture(&mut self, stream: &StreamState) -> Result<(), Error> {
        let timeline = stream.timeline();
        self.drain(timeline, Drain::All);
        self.timelines.sync_point(timeline);
        Ok(self.timelines.record_event(Resolved { timeline, stream: stream.stream() })?)
    }
}
