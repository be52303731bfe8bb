//! How far one lane's work has got, and the events that tell.

use std::collections::VecDeque;
use std::sync::Arc;
// Not `crate::sync`: the count orders nothing.
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::mark::{Home, Mark};
use super::queue::Queue;
use super::tuning::FENCES;
use crate::cuda::driver::{Context, Event, GraphLife, Result, StreamRef};

/// What a lane is found by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    /// A stream's id, which unlike its handle is never reused.
    Stream(u64),
    /// A capture's id, and one stream in it, which cannot be asked for its own id.
    Capture(u64, Name),
    /// The blocks of one stream that are known by pointer.
    Pointers(Home),
}

/// What a stream's handle means on the calling thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Handle(usize),
    /// `CU_STREAM_PER_THREAD`, which is a different stream on each.
    PerThread(u64),
}

thread_local! {
    /// A number that no other thread has had.
    static THREAD: u64 = {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        NEXT.fetch_add(1, Relaxed)
    };
}

impl Name {
    pub fn of(stream: StreamRef<'_>) -> Self {
        match stream.is_per_thread() {
            true => Self::PerThread(THREAD.with(|&number| number)),
            false => Self::Handle(stream.handle().addr()),
        }
    }
}

#[derive(Debug, Default)]
pub enum Kind {
    /// The pool keeps the stream alive, so it may record an event whenever it needs one.
    Own(Arc<Queue>),
    /// The stream may be gone after any call, so each call that marks it records an event.
    Foreign,
    /// Complete once the graph and its launches are gone.
    Graph(GraphLife),
    /// One stream's blocks that are known by pointer. The stream is never called.
    Pointers(Home),
    /// No stream.
    #[default]
    Vacant,
}

/// An event that ends an epoch.
#[derive(Debug)]
struct Fence {
    epoch: u64,
    /// Counted, so that the host can wait for it without the device's lock.
    event: Arc<Event>,
}

#[derive(Debug, Default)]
pub struct Lane {
    pub kind: Kind,
    pub key: Option<Key>,
    /// The context of a foreign stream.
    pub context: Option<Context>,
    /// For a graph: whether the pool ended its capture, and so made a `Graph` that holds the pool.
    pub ended: bool,
    /// Whether streams that the pool has never seen may use the lane's memory, as PyTorch's rule allows.
    /// Only the completion of all the device's work then proves an epoch complete.
    pub has_unseen_users: bool,
    /// The epoch that is open.
    pub epoch: u64,
    /// The latest epoch that a mark names.
    pub marked: u64,
    /// The latest epoch that is known to be complete.
    pub done: u64,
    /// The bytes in the large blocks that were made on this lane, live or cached.
    pub large: usize,
    /// How many blocks that were made on this lane are known by pointer, live or cached.
    pub pointers: usize,
    /// How many blocks' records name this lane.
    pub users: usize,
    /// The latest mark of each other lane that this one has waited for.
    pub awaited: Vec<Mark>,
    /// Oldest first.
    fences: VecDeque<Fence>,
    spare_events: Vec<Arc<Event>>,
}

impl Lane {
    pub fn new(kind: Kind, key: Option<Key>, epoch: u64) -> Self {
        Self { kind, key, epoch, done: epoch - 1, ..Self::default() }
    }

    /// The latest epoch that is complete, or that an event stands for.
    pub fn fenced(&self) -> u64 {
        self.fences.back().map_or(0, |fence| fence.epoch).max(self.done)
    }

    /// Whether some mark has no event to tell when it is complete.
    pub fn owes_fence(&self) -> bool {
        self.marked > self.fenced()
    }

    /// Ends the open epoch with an event on `stream`, which is this lane's and is not capturing.
    pub fn fence(&mut self, stream: StreamRef<'_>, next_epoch: u64) -> Result<()> {
        if self.fences.len() == FENCES {
            let newest = &mut self.fences[FENCES - 1];
            newest.event.record(stream)?;
            newest.epoch = self.epoch;
        } else {
            let event = match self.spare_events.pop() {
                Some(event) => event,
                None => Arc::new(Event::new(stream.context())?),
            };
            event.record(stream)?;
            self.fences.push_back(Fence { epoch: self.epoch, event });
        }
        self.epoch = next_epoch;
        Ok(())
    }

    /// The earliest event that follows `epoch`, and the epoch that it ends.
    pub fn fence_after(&self, epoch: u64) -> Option<(&Arc<Event>, u64)> {
        let fence = self.fences.iter().find(|fence| fence.epoch >= epoch)?;
        Some((&fence.event, fence.epoch))
    }

    /// Learns what has completed, and says whether anything has. A failed query is not completion.
    pub fn poll(&mut self) -> bool {
        let before = self.done;
        if self.is_dead_graph() && !self.has_unseen_users {
            self.done = self.epoch;
        }
        while self.fences.front().is_some_and(|fence| fence.event.is_complete() == Ok(true)) {
            if let Some(Fence { epoch, event }) = self.fences.pop_front() {
                self.done = self.done.max(epoch);
                self.spare_events.push(event);
            }
        }
        self.done != before
    }

    pub fn queue(&self) -> Option<&Queue> {
        match &self.kind {
            Kind::Own(queue) => Some(queue),
            _ => None,
        }
    }

    pub fn is_graph(&self) -> bool {
        matches!(self.kind, Kind::Graph(_))
    }

    fn is_dead_graph(&self) -> bool {
        matches!(&self.kind, Kind::Graph(life) if life.is_over())
    }

    /// Whether some mark is complete once the device's present work is, and no event of the lane's says so.
    pub fn awaits_device(&self) -> bool {
        self.owes_fence()
            && match self.kind {
                Kind::Foreign | Kind::Pointers(_) => true,
                Kind::Graph(_) => self.has_unseen_users && self.is_dead_graph(),
                Kind::Own(_) | Kind::Vacant => false,
            }
    }

    /// For a graph: whether it is known to be gone, with its launches.
    pub fn is_released(&self) -> bool {
        self.done >= self.epoch || self.has_unseen_users && self.is_dead_graph()
    }

    /// A foreign capture's end is never seen, so its graph counts for as long as it lives.
    pub fn may_be_capturing(&self) -> bool {
        self.is_graph() && !self.ended && !self.is_released()
    }

    /// Whether nothing refers to the lane's work any more.
    pub fn is_idle(&self) -> bool {
        self.users == 0 && self.pointers == 0 && self.marked <= self.done
    }
}
