//! Streams, and the implicit order between the legacy stream and the blocking ones.

use std::collections::{BTreeMap, BTreeSet};

use super::capture::Lane;
use super::handles::{Handle, Tag};
use super::{ContextId, Machine, Point, Work};
use crate::status::{Result, Status, require};
use crate::violation::Kind;

pub const LEGACY: Handle = Handle(1);
const PER_THREAD: Handle = Handle(2);

/// Smaller ids are those of legacy streams.
const FIRST_ID: u64 = 1 << 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flavor {
    Legacy,
    Blocking,
    NonBlocking,
}

#[derive(Clone, Copy)]
pub struct Stream {
    pub handle: Handle,
    pub id: u64,
    pub context: ContextId,
    pub flavor: Flavor,
    pub queue: usize,
    /// Its part in a capture.
    pub lane: Option<Lane>,
}

#[derive(Default)]
pub struct Streams {
    pub live: BTreeMap<Handle, Stream>,
    /// The legacy stream of each context, and the default stream of each thread there.
    defaults: BTreeMap<(ContextId, Option<u64>), Handle>,
    /// Handles to reuse, the last destroyed first.
    dead: Vec<Handle>,
    /// The streams that are ordered with a legacy stream, and those.
    ordered: BTreeSet<Handle>,
    issued: u64,
}

impl Streams {
    pub fn created(&self) -> usize {
        self.live.len() - self.defaults.len()
    }
}

/// A small number that no other created stream has at the same time.
pub fn slot_of(stream: Handle) -> usize {
    stream.index() as usize
}

impl Machine {
    pub fn create_stream(&mut self, flags: u32) -> Result<Stream> {
        let context = self.current()?;
        require!(flags <= 1, "unknown flags {flags:#x}");
        let unused = Handle::new(Tag::Stream, self.epoch, self.streams.created() as u64);
        let handle = self.streams.dead.pop().unwrap_or(unused);
        Ok(self.add_stream(
            handle,
            context,
            if flags == 0 { Flavor::Blocking } else { Flavor::NonBlocking },
        ))
    }

    fn add_stream(&mut self, handle: Handle, context: ContextId, flavor: Flavor) -> Stream {
        self.streams.issued += 1;
        // Ids are not reused even after a reset, because a program may have remembered one.
        let unique = (self.epoch << 32) + FIRST_ID + self.streams.issued;
        let id = if flavor == Flavor::Legacy { context.legacy_stream_id() } else { unique };
        let stream =
            Stream { handle, id, context, flavor, queue: self.queues.open(context), lane: None };
        self.streams.live.insert(handle, stream);
        if flavor != Flavor::NonBlocking {
            self.streams.ordered.insert(handle);
        }
        stream
    }

    /// The stream that the caller means by `handle`.
    pub fn stream(&mut self, handle: Handle) -> Result<Stream> {
        match handle {
            Handle::NULL | LEGACY => Ok(self.default_stream(self.current()?, None)),
            PER_THREAD => Ok(self.default_stream(self.current()?, Some(self.caller.thread))),
            _ => self
                .streams
                .live
                .get(&handle)
                .copied()
                .ok_or_else(|| handle.dead(Tag::Stream, self.epoch)),
        }
    }

    fn default_stream(&mut self, context: ContextId, thread: Option<u64>) -> Stream {
        if let Some(handle) = self.streams.defaults.get(&(context, thread)) {
            return self.streams.live[handle];
        }
        let handle = Handle::new(Tag::DefaultStream, self.epoch, self.streams.issued);
        self.streams.defaults.insert((context, thread), handle);
        self.add_stream(
            handle,
            context,
            if thread.is_some() { Flavor::Blocking } else { Flavor::Legacy },
        )
    }

    /// Its work goes on, and its handle is the next to be given out.
    pub fn destroy_stream(&mut self, handle: Handle) -> Result {
        require!(handle > PER_THREAD, "a default stream cannot be destroyed");
        let stream = self.stream(handle)?;
        if let Some(lane) = stream.lane {
            self.report(Kind::Capture, "the stream is being captured");
            self.abandon_capture(lane.capture);
        }
        if stream.flavor == Flavor::Blocking {
            let legacy = self.default_stream(stream.context, None);
            self.submit(legacy.queue, Work::Marker, &[self.queues.tail(stream.queue).clone()]);
        }
        self.remove_stream(stream);
        Ok(())
    }

    pub(super) fn destroy_streams_of(&mut self, context: ContextId) {
        let streams: Vec<Stream> =
            self.streams.live.values().filter(|it| it.context == context).copied().collect();
        for stream in streams {
            stream.lane.into_iter().for_each(|lane| self.abandon_capture(lane.capture));
            self.remove_stream(stream);
        }
        self.streams.defaults.retain(|key, _| key.0 != context);
    }

    fn remove_stream(&mut self, stream: Stream) {
        self.streams.live.remove(&stream.handle);
        self.streams.ordered.remove(&stream.handle);
        self.queues.close(stream.queue);
        if stream.handle == Handle::new(Tag::Stream, self.epoch, stream.handle.index()) {
            self.streams.dead.push(stream.handle);
        }
    }

    /// The streams that work on `stream` waits for without being told.
    pub(super) fn implied_by(&self, stream: Stream) -> impl Iterator<Item = &Stream> {
        let others = self.streams.ordered.iter().map(|handle| &self.streams.live[handle]);
        others.filter(move |other| {
            stream.flavor != Flavor::NonBlocking
                && other.flavor != stream.flavor
                && other.context == stream.context
        })
    }

    /// Fails if `stream` is a legacy stream that would have to wait for a capture.
    pub(super) fn check_implied(&mut self, stream: Stream) -> Result {
        let captures: Vec<Handle> =
            self.implied_by(stream).filter_map(|other| Some(other.lane?.capture)).collect();
        self.invalidate(
            &captures,
            Status::STREAM_CAPTURE_IMPLICIT,
            "the legacy stream would wait for a capture",
        )
    }

    /// Queues work on a stream, or adds it to the stream's capture.
    pub fn enqueue(&mut self, stream: Stream, work: Work) -> Result {
        match stream.lane {
            Some(lane) => self.capture_work(lane, work),
            None => self.enqueue_after(stream, work, Vec::new()),
        }
    }

    pub(super) fn enqueue_after(
        &mut self,
        stream: Stream,
        work: Work,
        mut after: Vec<Point>,
    ) -> Result {
        self.check_implied(stream)?;
        after.extend(self.implied_by(stream).map(|other| self.queues.tail(other.queue).clone()));
        self.submit(stream.queue, work, &after);
        Ok(())
    }

    /// What a query or a synchronization of a stream asks about.
    pub fn end_of_stream(&mut self, handle: Handle) -> Result<Vec<Point>> {
        let stream = self.stream(handle)?;
        self.forbid_on_captured(stream)?;
        self.forbid_during_capture()?;
        self.check_implied(stream)?;
        let implied = self.implied_by(stream).filter(|_| stream.flavor == Flavor::Legacy);
        Ok(implied.chain([&stream]).map(|stream| self.queues.tail(stream.queue).clone()).collect())
    }

    /// Whether `points` are complete. If they are, the host has its proof.
    pub fn query(&mut self, points: &[Point]) -> Result {
        if !points.iter().all(|point| self.queues.is_done(point.stamp)) {
            return Err(Status::NOT_READY.into());
        }
        points.iter().for_each(|point| self.queues.known.join(&point.clock));
        Ok(())
    }
}
