//! How far one sequence of work has got, and the events that tell.

use core::mem;
use std::collections::VecDeque;
use std::sync::Arc;

use super::event_pool::EventPool;
use super::key::Key;
use super::stream::StreamState;
use super::sync_point::SyncPoint;
use crate::cuda::driver::{Context, Event, GraphLife, Result, StreamRef};

/// The events that one timeline may have pending. Beyond that, the newest is recorded again.
pub const PENDING_EVENTS: usize = 8;

/// Whose work a timeline is, which decides how its completion is learnt.
#[derive(Debug, Default)]
pub enum Kind {
    /// A stream that the pool keeps alive, so that it may record an event whenever it needs one.
    Owned(Arc<StreamState>),
    /// A stream that may be gone after any call, so each call that takes a sync point records an event.
    Foreign,
    /// A stream's part in a capture. It is complete once the graph and its launches are gone.
    Graph(GraphLife),
    /// One stream's blocks that are known by pointer. The stream is never called.
    Pointers,
    /// Nobody's: the id is free.
    #[default]
    Vacant,
}

/// One sequence of work, in epochs. Recording an event ends the open epoch, so
/// `done <= last_recorded() < epoch` for a stream.
#[derive(Debug, Default)]
pub struct Timeline {
    kind: Kind,
    key: Option<Key>,
    /// Where the stream was made, unless the pool made it or does not know it.
    context: Option<Context>,
    /// For a graph: whether the pool ended its capture, and so made a `Graph` that holds the pool.
    is_own_graph: bool,
    has_unseen_users: bool,
    /// The epoch that is open.
    epoch: u64,
    /// The latest epoch that a sync point names.
    named: u64,
    /// The latest epoch that is known to be complete.
    done: u64,
    /// How many blocks keep the timeline open.
    references: usize,
    /// The latest sync point of each other timeline that this one has waited for.
    awaited: Vec<SyncPoint>,
    /// Each with the epoch that it ends, oldest first. They are counted, so that the host can wait for one
    /// without the device's lock.
    events: VecDeque<(u64, Arc<Event>)>,
}

impl Timeline {
    pub(super) fn new(kind: Kind, key: Option<Key>, context: Option<Context>, epoch: u64) -> Self {
        Self { kind, key, context, epoch, done: epoch - 1, ..Self::default() }
    }

    /// Makes the timeline vacant. Its sync points stay complete.
    pub(super) fn close(&mut self) {
        *self = Self { done: self.epoch, ..Self::default() };
    }

    #[inline]
    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    pub fn key(&self) -> Option<Key> {
        self.key
    }

    #[inline]
    pub fn context(&self) -> Option<Context> {
        self.context
    }

    /// The stream, if the pool keeps it alive.
    #[inline]
    pub fn owned(&self) -> Option<&Arc<StreamState>> {
        match &self.kind {
            Kind::Owned(state) => Some(state),
            _ => None,
        }
    }

    pub(super) fn adopt(&mut self, state: Arc<StreamState>) {
        self.kind = Kind::Owned(state);
    }

    /// Whether streams that the pool has never seen may use the timeline's memory, as PyTorch's rule
    /// allows. Only the completion of all the device's work then proves an epoch complete.
    pub fn has_unseen_users(&self) -> bool {
        self.has_unseen_users
    }

    #[inline]
    pub fn allow_unseen_users(&mut self) {
        self.has_unseen_users = true;
    }

    /// Keeps the timeline open until a matching [`release`](Self::release).
    #[inline]
    pub fn retain(&mut self) {
        self.references += 1;
    }

    #[inline]
    pub fn release(&mut self) {
        self.references -= 1;
    }

    pub fn references(&self) -> usize {
        self.references
    }

    /// The open epoch, for a sync point.
    #[inline]
    pub(super) fn name_epoch(&mut self) -> u64 {
        self.named = self.epoch;
        self.epoch
    }

    pub(super) fn has_named(&self, epoch: u64) -> bool {
        epoch <= self.named
    }

    pub(super) fn is_open_epoch_named(&self) -> bool {
        self.named == self.epoch
    }

    /// Opens the epoch `next`, and returns the one that ends.
    pub(super) fn end_epoch(&mut self, next: u64) -> u64 {
        mem::replace(&mut self.epoch, next)
    }

    #[inline]
    pub(super) fn is_done(&self, epoch: u64) -> bool {
        epoch <= self.done
    }

    pub(super) fn complete(&mut self, epoch: u64) {
        self.done = self.done.max(epoch);
    }

    /// Whether some sync point is not known to be complete.
    pub(super) fn is_pending(&self) -> bool {
        self.named > self.done
    }

    /// Whether nothing refers to the timeline's work any more.
    pub fn is_idle(&self) -> bool {
        self.references == 0 && !self.is_pending()
    }

    /// The latest epoch that is complete, or that an event stands for.
    pub fn last_recorded(&self) -> u64 {
        self.events.back().map_or(0, |&(epoch, _)| epoch).max(self.done)
    }

    /// Whether some sync point has no event to tell when it is complete.
    pub(super) fn lacks_event(&self) -> bool {
        self.named > self.last_recorded()
    }

    /// Ends the open epoch with an event on `stream`, which is this timeline's and is not capturing.
    pub(super) fn record(
        &mut self,
        stream: StreamRef<'_>,
        next: u64,
        spare: &EventPool,
    ) -> Result<()> {
        if let Some((epoch, newest)) = self.events.get_mut(PENDING_EVENTS - 1) {
            newest.record(stream)?;
            *epoch = self.epoch;
        } else {
            self.events.push_back((self.epoch, Arc::new(spare.record(stream)?)));
        }
        self.epoch = next;
        Ok(())
    }

    /// The earliest event that follows `epoch`, with the epoch that it ends.
    pub(super) fn event_after(&self, epoch: u64) -> Option<&(u64, Arc<Event>)> {
        self.events.iter().find(|&&(ended, _)| ended >= epoch)
    }

    /// Whether recording an event or polling could show anything new.
    #[inline]
    pub fn can_progress(&self) -> bool {
        !self.events.is_empty() || self.is_graph() || self.owned().is_some() && self.is_pending()
    }

    /// Learns what has completed, and says whether anything has.
    pub(super) fn poll(&mut self, spare: &EventPool) -> bool {
        let before = self.done;
        if self.is_dead_graph() && !self.has_unseen_users {
            self.done = self.epoch;
        }
        while self.events.front().is_some_and(|(_, event)| event.is_complete() == Ok(true))
            && let Some((epoch, event)) = self.events.pop_front()
        {
            self.complete(epoch);
            // A trim may still hold the event. If it were recorded again, the trim would wait for other work.
            Arc::into_inner(event).into_iter().for_each(|event| spare.recycle(event));
        }
        self.done != before
    }

    pub(super) fn has_awaited(&self, point: SyncPoint) -> bool {
        self.awaited.iter().any(|it| it.timeline == point.timeline && it.epoch >= point.epoch)
    }

    pub(super) fn note_awaited(&mut self, point: SyncPoint) {
        self.awaited.retain(|it| it.timeline != point.timeline);
        self.awaited.push(point);
    }

    /// Whether some sync point is complete once the device's present work is, and has no event of its own.
    #[inline]
    pub(super) fn awaits_device(&self) -> bool {
        self.is_pending()
            && self.lacks_event()
            && match self.kind {
                Kind::Foreign | Kind::Pointers => true,
                Kind::Graph(_) => self.has_unseen_users && self.is_dead_graph(),
                Kind::Owned(_) | Kind::Vacant => false,
            }
    }

    pub fn is_graph(&self) -> bool {
        matches!(self.kind, Kind::Graph(_))
    }

    fn is_dead_graph(&self) -> bool {
        matches!(&self.kind, Kind::Graph(life) if life.is_over())
    }

    /// For a graph: whether it is known to be gone, with its launches.
    pub fn is_released(&self) -> bool {
        self.done >= self.epoch || self.has_unseen_users && self.is_dead_graph()
    }

    /// A foreign capture's end is never seen, so its graph counts for as long as it lives.
    pub fn may_be_capturing(&self) -> bool {
        self.is_graph() && !self.is_own_graph && !self.is_released()
    }

    pub(super) fn is_own_graph(&self) -> bool {
        self.is_own_graph
    }

    /// Notes that the pool has ended the capture with this id.
    pub(super) fn end_capture(&mut self, capture: u64) {
        self.is_own_graph |= matches!(self.key, Some(Key::Capture(id, _)) if id == capture);
    }

    /// Completes a graph of the pool's own that is known to be gone, and says whether this is one.
    pub(super) fn finish_own_graph(&mut self) -> bool {
        let is_provable = self.is_own_graph && !self.has_unseen_users;
        if is_provable {
            self.done = self.epoch;
        }
        is_provable
    }
}
