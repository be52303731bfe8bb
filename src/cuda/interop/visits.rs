//! Work on streams that nothing here keeps alive, each known by an event behind its last call.

use core::ptr;

use crate::cuda::driver::{DriverError, Event, Marker, Result, StreamRef};

struct Visit {
    id: u64,
    marker: Marker,
}

/// The streams that have used some memory since it was last written, the writer included.
#[derive(Default)]
pub struct Visits {
    /// Boxed, so that a marker stays put while the list grows.
    #[allow(clippy::vec_box)]
    visits: Vec<Box<Visit>>,
    /// Whether the first visit is a write that the memory's owner has yet to wait for.
    written: bool,
}

impl Visits {
    /// The marker for a read on `stream`, which is not capturing. A stream that is new here waits
    /// for the write, and is passed to `prepare`.
    ///
    /// The marker stays at its address until [`write`](Self::write), [`settle`](Self::settle),
    /// [`into_markers`](Self::into_markers) or the drop.
    pub fn read<E: From<DriverError>>(
        &mut self,
        stream: StreamRef<'_>,
        prepare: impl FnOnce() -> Result<(), E>,
    ) -> Result<*const Marker, E> {
        let id = stream.id()?;
        let is_ours = |visit: &Visit| {
            visit.marker.has_handle_of(stream) && (visit.id == id || !stream.is_per_thread())
        };
        let found = self.visits.iter().position(|visit| is_ours(visit));
        if let Some(visit) = found.map(|index| &self.visits[index]).filter(|it| it.id == id) {
            return Ok(ptr::from_ref(&visit.marker));
        }
        if let Some(writer) = self.visits.first().filter(|_| self.written) {
            writer.marker.with(|event| stream.wait_outside_capture(event))?;
        }
        prepare()?;
        let index = match found {
            // A destroyed stream had this handle. Going on from its work keeps the list short.
            Some(index) => self.visits[index]
                .marker
                .with(|it| stream.wait_outside_capture(it))
                .map(|()| index)?,
            None => {
                self.visits.push(Box::new(Visit { id, marker: Marker::new(stream)? }));
                self.visits.len() - 1
            }
        };
        self.visits[index].id = id;
        Ok(ptr::from_ref(&self.visits[index].marker))
    }

    /// Whether `stream` made the last write, and nothing else has used or waited for the memory.
    pub fn is_only_writer(&self, stream: StreamRef<'_>) -> Result<bool> {
        match &self.visits[..] {
            [only] if self.written && only.marker.has_handle_of(stream) => {
                Ok(only.id == stream.id()?)
            }
            _ => Ok(false),
        }
    }

    /// As [`read`](Self::read), for a write: `stream` waits for every other.
    pub fn write<E: From<DriverError>>(
        &mut self,
        stream: StreamRef<'_>,
        prepare: impl FnOnce() -> Result<(), E>,
    ) -> Result<&Marker, E> {
        if !self.is_only_writer(stream)? {
            let visit = Box::new(Visit { id: stream.id()?, marker: Marker::new(stream)? });
            self.visits
                .iter()
                .try_for_each(|it| it.marker.with(|event| stream.wait_outside_capture(event)))?;
            prepare()?;
            // The earlier visits are forgotten, so the marker must cover them even if no call follows.
            visit.marker.with(|event| event.record(stream))?;
            (self.visits, self.written) = (vec![visit], true);
        }
        Ok(&self.visits[0].marker)
    }

    /// Has the owner `wait` for the write, if there is one that it has not waited for.
    pub fn settle_write(&mut self, wait: impl FnOnce(&Event) -> Result<()>) -> Result<()> {
        if self.written {
            self.visits[0].marker.with(wait)?;
            self.written = false;
        }
        Ok(())
    }

    /// Has the owner `wait` for every visit, and forgets them.
    pub fn settle(&mut self, mut wait: impl FnMut(&Event) -> Result<()>) -> Result<()> {
        self.visits.iter().try_for_each(|visit| visit.marker.with(&mut wait))?;
        self.visits.clear();
        self.written = false;
        Ok(())
    }

    pub fn into_markers(self) -> impl Iterator<Item = Marker> {
        self.visits.into_iter().map(|visit| visit.marker)
    }
}
