//! Blocks whose uses must be tracked: those on foreign streams, on several streams, or in a graph.

use super::Shared;
use super::lane::{Key, Name};
use super::mark::LaneId;
use super::order::Price;
use super::state::State;
use super::tickets::PieceId;
use super::users::User;
use super::visit::{Visit, driver_stream};
use crate::cuda::driver::{Event, StreamRef};
use crate::storage::{Error, Stream};

/// Whether a stream that starts to use a block must follow the block's other streams.
#[derive(Clone, Copy, PartialEq)]
pub enum Ordering {
    Ours,
    Callers,
}

impl Shared {
    /// Notes that work on `stream` uses a block. It returns users that no longer matter, to be
    /// dropped without the lock.
    pub fn add_use(
        &self,
        state: &mut State,
        id: PieceId,
        stream: &Stream,
        ordering: Ordering,
    ) -> Result<Vec<User>, Error> {
        let ticket = self.tickets.get(id);
        let visit = self.visit(state, stream)?;
        if !ticket.is_tracked() {
            if ticket.lane() == visit.lane {
                return Ok(Vec::new());
            }
            state.track(id, ticket.lane(), None);
        }
        // First, so that the lane stays open while others are visited.
        let is_new = state.track(id, visit.lane, Some(stream));
        // Before the waits, which then cover all the work that these will ever have.
        let follows = ordering == Ordering::Ours && !state.order[visit.lane].is_graph();
        let needless = if is_new { state.needless_users(id, follows) } else { Vec::new() };
        if ordering == Ordering::Ours {
            let others = state.records[&id].iter().filter(|user| user.lane != visit.lane);
            for other in others.cloned().collect::<Vec<_>>() {
                self.order_after(state, visit, &other)?;
            }
        }
        Ok(state.forget_users(id, &needless))
    }

    /// Has `visit`'s later work follow what `other` has been given so far.
    fn order_after(&self, state: &mut State, visit: Visit<'_>, other: &User) -> Result<(), Error> {
        match (state.order[visit.lane].key, state.order[other.lane].key) {
            (Some(Key::Capture(ours, _)), Some(Key::Capture(theirs, name))) if ours == theirs => {
                let stream = other.stream.as_ref().expect("a capture's stream is kept");
                let stream = driver_stream(self.context, stream)?;
                if Name::of(stream.handle()) != name {
                    return Err(Error::Unsupported("following another thread's default stream"));
                }
                return join_in_capture(visit.stream, stream);
            }
            // Whoever launches a graph orders it.
            (Some(Key::Capture(..)), _) | (_, Some(Key::Capture(..))) => return Ok(()),
            _ => {}
        }
        let mut mark = state.order.mark(other.lane);
        match &other.stream {
            Some(stream) if state.order[other.lane].queue().is_none() => {
                let theirs = self.visit(state, stream)?;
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
            return Err(Error::Unsupported(
                "following a foreign stream that is capturing, or another thread's default stream,",
            ));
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
            let lane = match self.visit(state, stream) {
                Ok(visit) => {
                    let mark = state.order.mark(visit.lane);
                    marks.retain(|earlier| earlier.lane != mark.lane);
                    marks.push(mark);
                    state.leave(visit);
                    Some(visit.lane)
                }
                // Its capture has failed, and will never be a graph.
                Err(Error::Unsupported(_)) => None,
                // The driver would say nothing, as in a host callback: it may be in any capture.
                Err(_) => {
                    let open = state.order.ids().filter(|&it| state.order[it].may_be_capturing());
                    let open: Vec<_> = open.collect();
                    marks.extend(open.into_iter().map(|lane| state.order.mark(lane)));
                    None
                }
            };
            if lane.is_none_or(|lane| state.order[lane].is_graph()) {
                let fed = users.iter().filter(|it| it.stream.as_ref().unwrap_or(home) == stream);
                // A stream that met the block only in captures may have used it since one ended.
                if fed.clone().all(|user| state.order[user.lane].is_graph())
                    && fed.clone().any(|user| Some(user.lane) != lane)
                {
                    let outside = self.lane_outside_capture(state, stream);
                    marks.push(state.order.mark(outside));
                }
            }
        }
        users.iter().for_each(|user| state.untrack(user));
        let mark = state.order.join(marks);
        state.release(id, mark);
        users
    }

    /// The lane of `stream`'s real work, as far as can be told without the driver.
    fn lane_outside_capture(&self, state: &State, stream: &Stream) -> LaneId {
        let stream = driver_stream(self.context, stream).ok();
        let is_its = |&lane: &LaneId| {
            state.order[lane].queue().is_some_and(|it| Some(it.stream()) == stream)
        };
        state.order.ids().find(is_its).unwrap_or(LaneId::UNKNOWN)
    }
}

/// Adds an edge between two streams of one capture.
fn join_in_capture(later: StreamRef<'_>, earlier: StreamRef<'_>) -> Result<(), Error> {
    let event = Event::new(earlier.context())?;
    event.record(earlier)?;
    Ok(later.wait(&event)?)
}
