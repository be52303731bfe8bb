//! The model's streams: one or two of each kind that a pool accepts.

use tensalloc::cuda::PoolStream;
use tensalloc::internal::cuda::{Context, OwnedStream, StreamRef};
use tensalloc::storage::Stream;

use super::World;

pub const SLOTS: usize = 8;
/// The first few are the pool's own.
pub const OWN: usize = 3;

pub enum Kind {
    Legacy,
    /// The pool's own, or a neighbour's.
    Counted(PoolStream),
    Raw(OwnedStream),
}

pub struct Line {
    pub kind: Kind,
    pub context: Context,
    pub serial: usize,
    /// While it is capturing: the blocks that the capture has written.
    pub captured: Option<Vec<usize>>,
}

impl Line {
    pub fn driver(&self) -> StreamRef<'_> {
        match &self.kind {
            Kind::Legacy => StreamRef::legacy(self.context),
            // SAFETY: the line keeps the stream alive.
            Kind::Counted(stream) => unsafe { StreamRef::new(self.context, stream.handle()) },
            Kind::Raw(stream) => stream.as_ref(),
        }
    }

    pub fn stream(&self) -> Stream {
        match &self.kind {
            Kind::Counted(stream) => Stream::clone(stream),
            // SAFETY: `replace` frees the blocks that know a handle before it destroys the stream.
            _ => unsafe { Stream::from_raw(self.driver().handle()) },
        }
    }

    /// Whether the pool can tell the stream's device from its handle.
    pub fn goes_by_handle(&self) -> bool {
        self.context.ordinal() == 0
    }
}

impl World<'_> {
    pub fn next_serial(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }

    pub fn open(&mut self, slot: usize) -> Line {
        let context = Context::open((slot == 7).into()).unwrap();
        let kind = match slot {
            0..OWN => Kind::Counted(self.pool.stream().unwrap()),
            OWN..5 => Kind::Raw(OwnedStream::new(context).unwrap()),
            5 => Kind::Legacy,
            _ => Kind::Counted(self.neighbours[slot - 6].stream().unwrap()),
        };
        Line { kind, context, serial: self.next_serial(), captured: None }
    }

    /// Drops a stream with its work still queued. The next one may get its handle.
    pub fn replace(&mut self, slot: usize) {
        let Line { serial, ref captured, ref kind, .. } = self.lines[slot];
        if captured.is_some() || matches!(kind, Kind::Legacy) {
            return;
        }
        while let Some(index) = self.blocks.iter().position(|it| it.handles.contains(&serial)) {
            self.free(index);
        }
        self.lines[slot].kind = Kind::Legacy;
        self.lines[slot] = self.open(slot);
    }

    pub fn is_capturing(&self) -> bool {
        self.lines.iter().any(|line| line.captured.is_some())
    }
}
