//! Writes events as a trace.

use std::io::{self, BufWriter, Write};

use super::tag::Escaped;
use super::{MAX_LINE_BYTES, VERSION};
use crate::Device;
use crate::profile::{Action, Block, Event};

/// Writes a trace in the newest version of the format, through a buffer of its own.
///
/// It writes events as they are given. It is the [`Reader`](super::Reader) that checks that frees
/// match allocations.
#[derive(Debug)]
pub struct Writer<W: Write> {
    output: BufWriter<W>,
    line: Vec<u8>,
}

impl<W: Write> Writer<W> {
    /// Starts a trace in `output`.
    pub fn new(output: W) -> io::Result<Self> {
        let mut output = BufWriter::new(output);
        writeln!(output, "v {VERSION}")?;
        Ok(Self { output, line: Vec::new() })
    }

    /// Adds an event. One whose tag makes its line longer than 64 KiB is refused whole.
    pub fn write(&mut self, event: &Event) -> io::Result<()> {
        self.line.clear();
        format(event, &mut self.line)?;
        if self.line.len() > MAX_LINE_BYTES {
            let message = format!(
                "a tag makes a line of {} bytes, and a trace allows {MAX_LINE_BYTES}: shorten it",
                self.line.len()
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        self.line.push(b'\n');
        self.output.write_all(&self.line)
    }

    /// Flushes the trace and returns the output. Dropping the writer flushes too, but hides errors.
    pub fn finish(mut self) -> io::Result<W> {
        self.output.flush()?;
        Ok(self.output.into_inner()?)
    }
}

fn format(event: &Event, line: &mut Vec<u8>) -> io::Result<()> {
    let mut named_device = Device::Host;
    match event.action {
        Action::Alloc(Block { id, bytes, stream, device, .. }) => {
            named_device = device;
            write!(line, "a {id} {bytes} {stream}")?;
        }
        Action::Free(Block { id, .. }) => write!(line, "f {id}")?,
        Action::OutOfMemory { bytes, stream, device } => {
            named_device = device;
            write!(line, "o {bytes} {stream}")?;
        }
        Action::Step => write!(line, "s")?,
    }
    if let Some(time) = event.time {
        write!(line, " t={}", time.as_nanos().min(u64::MAX.into()))?;
    }
    if named_device != Device::Host {
        write!(line, " device={named_device}")?;
    }
    if let Some(address) = event.address {
        write!(line, " address={address}")?;
    }
    if let Some(reserved) = event.reserved {
        write!(line, " reserved={reserved}")?;
    }
    if let Some(tag) = &event.tag {
        write!(line, " tag={}", Escaped(tag))?;
    }
    Ok(())
}
