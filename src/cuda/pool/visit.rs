//! From the stream that a caller names to the lane that its work is on.

use core::ffi::c_void;

use super::lane::{Key, Kind, Name};
use super::mark::LaneId;
use super::queue::Queue;
use super::resolve::driver_stream;
use super::state::State;
use super::stream::Own;
use super::{Shared, global};
use crate::cuda::driver::{Capture, Context, StreamRef};
use crate::storage::{Error, Stream};

/// One call's stream, and the lane that it feeds now.
#[derive(Clone, Copy, Debug)]
pub struct Visit<'a> {
    pub lane: LaneId,
    pub stream: StreamRef<'a>,
    /// Whether the caller announces its captures, so that an event may be recorded on the whole device.
    pub may_ask_device: bool,
}

impl<'a> Visit<'a> {
    #[inline]
    pub fn new(lane: LaneId, stream: StreamRef<'a>) -> Self {
        Self { lane, stream, may_ask_device: false }
    }
}

/// Whether `handle` is the legacy stream, by either of its names.
#[inline]
fn is_legacy(handle: *mut c_void) -> bool {
    handle.addr() <= 1
}

impl Shared {
    /// The queue of `stream`, if it is this pool's own and is not capturing.
    #[inline]
    pub fn queue<'a>(&'a self, stream: &'a Stream) -> Option<&'a Queue> {
        if let Some(handle) = stream.as_raw() {
            return is_legacy(handle).then_some(&*self.legacy);
        }
        let own = stream.downcast_ref::<Own>()?;
        (core::ptr::eq(&*own.pool.0, self) && !own.queue.is_capturing()).then_some(&*own.queue)
    }

    /// Call it under the lock, and end with [`State::leave`].
    #[inline]
    pub fn visit<'a>(&'a self, state: &mut State, stream: &'a Stream) -> Result<Visit<'a>, Error> {
        match self.queue(stream) {
            Some(queue) => Ok(Visit::new(queue.lane, queue.stream())),
            None => state.identify(driver_stream(self.context, stream)?),
        }
    }
}

impl State {
    /// Asks the driver which lane `stream` feeds.
    pub fn identify<'a>(&mut self, stream: StreamRef<'a>) -> Result<Visit<'a>, Error> {
        // First, since asking a capturing stream for its id destroys the capture.
        let key = match stream.capture()? {
            None => Key::Stream(stream.id()?),
            Some(Capture { id: Some(id) }) => Key::Capture(id, Name::of(stream)),
            Some(_) => return Err(Error::Unsupported("using a stream whose capture has failed")),
        };
        self.visit_lane(key, stream)
    }

    /// A visit of `stream` to the lane with this key, which is opened if it is new.
    #[inline]
    pub fn visit_lane<'a>(&mut self, key: Key, stream: StreamRef<'a>) -> Result<Visit<'a>, Error> {
        let lane = match self.order.find(key) {
            Some(lane) => lane,
            None => self.open_lane(key, stream)?,
        };
        let context = self.order[lane].context.unwrap_or(stream.context());
        // SAFETY: the same stream, for the same time.
        Ok(Visit::new(lane, unsafe { StreamRef::new(context, stream.handle()) }))
    }

    #[cold]
    fn open_lane(&mut self, key: Key, stream: StreamRef<'_>) -> Result<LaneId, Error> {
        self.sweep();
        let (kind, context) = match key {
            Key::Stream(_) => (Kind::Foreign, owner(stream)?),
            Key::Capture(..) => (Kind::Graph(stream.graph_life()?), stream.context()),
            Key::Pointers(home) => (Kind::Pointers(home), self.context),
        };
        if context != self.context {
            if !self.strangers.contains(&context) {
                self.strangers.push(context);
            }
            if !self.backing.is_open_to(context.ordinal()) && context.can_access(self.context)? {
                self.backing.open_to(context.ordinal())?;
            }
        }
        let lane = self.order.open(kind, Some(key));
        self.order[lane].context = Some(context);
        Ok(lane)
    }

    /// Ends a visit. If the event fails, the stream's next visit records one.
    #[inline]
    pub fn leave(&mut self, visit: Visit<'_>) {
        if matches!(self.order[visit.lane].kind, Kind::Foreign) {
            let _ = self.order.fence(visit.lane, visit.stream);
        }
    }
}

/// The context that `stream` was made in. A raw handle may be of any device that has a pool.
fn owner(stream: StreamRef<'_>) -> Result<Context, Error> {
    for context in [stream.context()].into_iter().chain(global::contexts()) {
        // SAFETY: the same stream, for a shorter time.
        if unsafe { StreamRef::new(context, stream.handle()) }.belongs()? {
            return Ok(context);
        }
    }
    Err(Error::Unsupported("a stream of another context"))
}
