//! Blocks whose uses must be tracked: those on foreign streams, on several streams, or in a graph.

use super::Shared;
use super::lane::Key;
use super::mark::{LaneId, Mark};
use super::order::Price;
use super::state::State;
use super::tickets::PieceId;
use super::visit::{Visit, driver_stream};
use crate::cuda::driver::{Event, StreamRef};
use crate::storage::{Error, Stream};

/// A lane that has used a block, and the stream that fed it.
#[derive(Clone, Debug)]
pub struct User {
    lane: LaneId,
    /// `None` for the pool's own stream on which the block was made.
    stream: Option<Stream>,
}

/// Whether a stream that starts to use a block must follow the block's other streams.
#[derive(Clone, Copy, PartialEq)]
pub enum Ordering {
    Ours,
    Callers,
}

impl State {
    /// Notes that `lane`, fed by `stream`, uses the block.
    pub fn track(&mut self, id: PieceId, lane: LaneId, stream: Option<&Stream>) {
        let users = self.records.entry(id).or_default();
        if !users.iter().any(|user| user.lane == lane) {
            users.push(User { lane, stream: stream.cloned() });
            self.order[lane].users += 1;
            self.tickets.get(id).track();
        }
    }
}

impl Shared {
    /// Notes that work on `stream` uses a block.
    pub fn add_use(
        &self,
        state: &mut State,
        id: PieceId,
        stream: &Stream,
        ordering: Ordering,
    ) -> Result<(), Error> {
        let ticket = self.tickets.get(id);
        let visit = self.visit(state, stream)?;
        if !ticket.is_tracked() {
            if ticket.lane() == visit.lane {
                return Ok(());
            }
            state.track(id, ticket.lane(), None);
        }
        // First, so that the lane stays open while others are visited.
        state.track(id, visit.lane, Some(stream));
        if ordering == Ordering::Ours {
            let others = state.records[&id].iter().filter(|user| user.lane != visit.lane);
            for other in others.cloned().collect::<Vec<_>>() {
                self.order_after(state, visit, &other)?;
            }
        }
        Ok(())
    }

    /// Has `visit`'s later work follow what `other` has been given so far.
    fn order_after(&self, state: &mut State, visit: Visit<'_>, other: &User) -> Result<(), Error> {
        match (state.order[visit.lane].key, state.order[other.lane].key) {
            (Some(Key::Capture(ours, _)), Some(Key::Capture(theirs, _))) if ours == theirs => {
                let stream = other.stream.as_ref().expect("a capture's stream is kept");
                return join_in_capture(visit.stream, driver_stream(self.context, stream)?);
            }
            // Whoever launches a graph orders it.
            (Some(Key::Capture(..)), _) | (_, Some(Key::Capture(..))) => return Ok(()),
            _ => {}
        }
        let mut mark = state.order.mark(other.lane);
        match &other.stream {
            Some(stream) if state.order[other.lane].queue().is_none() => {
                let theirs = self.visit(state, stream)?;
                state.order.mark(theirs.lane);
                if theirs.lane == other.lane {
                    state.order.fence(theirs.lane, theirs.stream)?;
                }
            }
            _ => state.order.fence_own(other.lane)?,
        }
        if state.order[other.lane].queue().is_some_and(|queue| queue.is_capturing()) {
            // The event that came just before the capture is after all of the stream's real work.
            mark.epoch = state.order[other.lane].fenced();
        }
        if state.order.price(visit.lane, mark) == Price::Impossible {
            return Err(Error::Unsupported("following a foreign stream while it is capturing"));
        }
        Ok(state.order.follow(visit.lane, visit.stream, mark, &mut 0)?)
    }

    /// Frees a block that was made on `home`, behind all of its users. It returns their streams, to
    /// be dropped without the lock.
    pub fn free_tracked(&self, state: &mut State, id: PieceId, home: &Stream) -> Vec<User> {
        if !self.tickets.get(id).is_tracked() {
            state.track(id, self.tickets.get(id).lane(), None);
        }
        let users = state.records.remove(&id).unwrap_or_default();
        let mut marks: Vec<_> = users.iter().map(|user| state.order.mark(user.lane)).collect();
        // A stream may have begun or ended a capture since it first used the block.
        let others = users.iter().filter_map(|user| user.stream.as_ref()).filter(|&s| s != home);
        for stream in others.chain([home]) {
            match self.visit(state, stream) {
                Ok(visit) => {
                    let mark = state.order.mark(visit.lane);
                    marks.retain(|earlier| earlier.lane != mark.lane);
                    marks.push(mark);
                    state.leave(visit);
                }
                Err(_) => marks.extend(unidentified(state, &users)),
            }
        }
        users.iter().for_each(|user| state.order[user.lane].users -= 1);
        let mark = state.order.join(marks);
        state.release(id, mark);
        users
    }
}

/// The marks for a stream about which the driver would say nothing, as in a host callback. It may be
/// in any capture, and if the block came from a capture, its real work is on no lane that was marked.
fn unidentified(state: &mut State, users: &[User]) -> Vec<Mark> {
    let from_capture = users.iter().any(|user| state.order[user.lane].is_graph());
    let graphs = state.order.ids().filter(|&lane| state.order[lane].is_graph());
    let lanes: Vec<_> = graphs.chain(from_capture.then_some(LaneId::UNKNOWN)).collect();
    lanes.into_iter().map(|lane| state.order.mark(lane)).collect()
}

/// Adds an edge between two streams of one capture.
fn join_in_capture(later: StreamRef<'_>, earlier: StreamRef<'_>) -> Result<(), Error> {
    let event = Event::new(earlier.context())?;
    event.record(earlier)?;
    Ok(later.wait(&event)?)
}
