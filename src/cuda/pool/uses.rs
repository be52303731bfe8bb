//! Using a block whose streams must be tracked: one on foreign streams, on several streams, or in a graph.

use super::Shared;
use super::lane::{Key, Name};
use super::order::Price;
use super::resolve::driver_stream;
use super::state::State;
use super::tickets::PieceId;
use super::users::User;
use super::visit::Visit;
use crate::storage::{Error, Stream};

/// Whether a stream that starts to use a block must follow the block's other streams.
#[derive(Clone, Copy, PartialEq)]
pub enum Ordering {
    Ours,
    /// As `Ours`, for a use that only reads, and so need not follow other reads.
    OursToRead,
    Callers,
}

impl Shared {
    /// [`add_use`](Self::add_use), which a block that has stayed on its own stream can skip.
    #[inline]
    pub fn use_block(&self, id: PieceId, stream: &Stream, ordering: Ordering) -> Result<(), Error> {
        let ticket = self.tickets.get(id);
        if self.queue(stream).is_some_and(|q| q.lane == ticket.lane() && !ticket.is_tracked()) {
            return Ok(());
        }
        let forgotten = self.add_use(&mut *self.lock()?, id, stream, ordering)?;
        if !forgotten.is_empty() {
            // Dropping a cudarc stream makes its context current.
            let _entered = self.context.enter();
            drop(forgotten);
        }
        Ok(())
    }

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
        let follows = ordering != Ordering::Callers && !state.order[visit.lane].is_graph();
        let needless = if is_new { state.needless_users(id, follows) } else { Vec::new() };
        let may_read = |user: &User| user.lane == visit.lane && user.may_read;
        let is_ordered =
            ordering == Ordering::OursToRead && follows && state.records[&id].iter().any(may_read);
        if ordering != Ordering::Callers && !is_ordered {
            let others = state.records[&id].iter().filter(|user| user.lane != visit.lane);
            for other in others.cloned().collect::<Vec<_>>() {
                self.order_after(state, visit, &other)?;
            }
            for user in state.records.get_mut(&id).expect("the block is tracked") {
                user.may_read = match user.lane == visit.lane {
                    true => follows,
                    false => user.may_read && ordering == Ordering::OursToRead,
                };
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
                if Name::of(stream) != name {
                    return Err(Error::Unsupported("following another thread's default stream"));
                }
                return Ok(visit.stream.wait_for(stream)?);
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
        Ok(state.order.follow(visit.lane, visit.stream, mark, &mut state.use_waits)?)
    }
}
