//! Work on streams that nothing here keeps alive, each known by an event behind its last call.

use core::ptr;

use crate::cuda::driver::{DriverError, Event, Marker, Result, StreamRef};
use crate::storage::use_set::{UseKind, UseSet};

/// A stream's id, which is never reused, and the handle that its marker records on.
type Identity = (u64, usize);

fn identify(stream: StreamRef<'_>) -> Result<Identity> {
    Ok((stream.id()?, stream.handle().addr()))
}

fn wait_on(stream: StreamRef<'_>, marker: &Marker) -> Result<()> {
    marker.with(|event| stream.wait_outside_capture(event))
}

/// The streams that have used some memory since it was last written, the writer included. The markers
/// are boxed, so that one stays put while the set grows.
#[derive(Default)]
pub struct MarkedUses(UseSet<Identity, Box<Marker>>);

impl MarkedUses {
    /// The marker for a read on `stream`, which is not capturing. A stream that is new here waits
    /// for the write, and then `prepare` is called.
    ///
    /// The marker stays at its address until [`write`](Self::write), [`settle`](Self::settle),
    /// [`into_markers`](Self::into_markers) or the drop.
    pub fn read<E: From<DriverError>>(
        &mut self,
        stream: StreamRef<'_>,
        prepare: impl FnOnce() -> Result<(), E>,
    ) -> Result<*const Marker, E> {
        let reader = identify(stream)?;
        if !self.0.may_read(&reader) {
            self.0.last_writer().map_or(Ok(()), |(_, marker)| wait_on(stream, marker))?;
            prepare()?;
            let same_handle = self.0.iter().find(|(_, marker)| marker.has_handle_of(stream));
            match same_handle.filter(|_| !stream.is_per_thread()) {
                // A destroyed stream had this handle. Going on from its work keeps the set small.
                Some((&destroyed, marker)) => {
                    wait_on(stream, marker)?;
                    self.0.replace(&destroyed, reader);
                }
                None => {
                    let marker = Box::new(Marker::new(stream)?);
                    self.0.add(reader, || marker);
                }
            }
            self.0.note_ordered(&reader, UseKind::Read);
        }
        Ok(ptr::from_ref(&**self.0.get(&reader).expect("the reader is in the set")))
    }

    /// As [`read`](Self::read), for a write: `stream` waits for every other.
    pub fn write<E: From<DriverError>>(
        &mut self,
        stream: StreamRef<'_>,
        prepare: impl FnOnce() -> Result<(), E>,
    ) -> Result<&Marker, E> {
        let writer = identify(stream)?;
        let wrote_last = self.0.last_writer().is_some_and(|(last, _)| *last == writer);
        if !wrote_last || self.0.others(&writer).next().is_some() {
            let marker = Box::new(Marker::new(stream)?);
            self.0.iter().try_for_each(|(_, earlier)| wait_on(stream, earlier))?;
            prepare()?;
            // The earlier uses are forgotten, so the marker must cover them even if no call follows.
            marker.with(|event| event.record(stream))?;
            self.0 = UseSet::default();
            self.0.add(writer, || marker);
            self.0.note_ordered(&writer, UseKind::Write);
        }
        Ok(self.0.get(&writer).expect("the writer is in the set"))
    }

    /// Has the owner `wait` for the write, if there is one that it has not waited for.
    pub fn settle_write(&mut self, wait: impl FnOnce(&Event) -> Result<()>) -> Result<()> {
        self.0.last_writer().map_or(Ok(()), |(_, marker)| marker.with(wait))?;
        self.0.settle_write();
        Ok(())
    }

    /// Has the owner `wait` for every use, and forgets them.
    pub fn settle(&mut self, mut wait: impl FnMut(&Event) -> Result<()>) -> Result<()> {
        self.0.iter().try_for_each(|(_, marker)| marker.with(&mut wait))?;
        self.0 = UseSet::default();
        Ok(())
    }

    pub fn into_markers(mut self) -> impl Iterator<Item = Marker> {
        self.0.extract(|_, _| true).into_iter().map(|(_, marker)| *marker)
    }
}
