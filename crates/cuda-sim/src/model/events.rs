//! Events.

use std::time::Instant;

use super::streams::Stream;
use super::{ContextId, Handle, Machine, Point, Work};
use crate::status::{Fault, Result, Status, require};
use crate::violation::Kind;

const DISABLE_TIMING: u32 = 2;

/// Where an event was last recorded.
#[derive(Clone)]
pub enum Record {
    Never,
    Queued(Point),
    Captured { capture: Handle, node: usize },
}

pub struct Event {
    pub context: ContextId,
    pub record: Record,
    timed: bool,
    /// When the host recorded it. Simulated work takes no time.
    time: Option<Instant>,
}

impl Machine {
    pub fn create_event(&mut self, flags: u32) -> Result<Handle> {
        let context = self.current()?;
        require!(flags < 8, "unknown flags {flags:#x}");
        Ok(self.events.insert(Event {
            context,
            record: Record::Never,
            timed: flags & DISABLE_TIMING == 0,
            time: None,
        }))
    }

    pub fn destroy_event(&mut self, event: Handle) -> Result {
        self.events.remove(event).map(drop)
    }

    pub fn record_event(&mut self, event: Handle, stream: Handle) -> Result {
        let stream = self.stream(stream)?;
        if self.events.get(event)?.context != stream.context {
            return Err(Status::INVALID_HANDLE
                .blame(Kind::Context, "the event and the stream differ in context"));
        }
        self.enqueue(stream, Work::Marker)?;
        let record = match stream.lane {
            Some(lane) => Record::Captured {
                capture: lane.capture,
                node: self.captures[&lane.capture].last_node(),
            },
            None => Record::Queued(self.queues.tail(stream.queue).clone()),
        };
        let event = self.events.get_mut(event)?;
        (event.record, event.time) = (record, event.timed.then(Instant::now));
        Ok(())
    }

    /// Makes the event stand for the work of every stream of the context. It holds none of them up.
    pub fn record_context_event(&mut self, event: Handle, context: ContextId) -> Result {
        if self.events.get(event)?.context != context {
            return Err(
                Status::INVALID_HANDLE.blame(Kind::Context, "the event is of another context")
            );
        }
        self.forbid_in_captured(context)?;
        let ends = self.queues.tails(Some(context));
        let queue = self.queues.open(context);
        self.submit(queue, Work::Marker, &ends);
        self.queues.close(queue);
        self.events.get_mut(event)?.record = Record::Queued(self.queues.tail(queue).clone());
        Ok(())
    }

    pub fn wait_for_event(&mut self, stream: Stream, event: Handle, flags: u32) -> Result {
        require!(flags <= 1, "unknown flags {flags:#x}");
        match (self.events.get(event)?.record.clone(), stream.lane) {
            (_, Some(lane)) if flags == 1 => self.capture_external_wait(lane, event),
            _ if flags == 1 => {
                Err(Status::ILLEGAL_STATE
                    .blame(Kind::Capture, "an external wait outside a capture"))
            }
            (Record::Never, _) => Ok(()),
            (Record::Queued(point), None) => self.enqueue_after(stream, Work::Marker, vec![point]),
            (Record::Queued(_), Some(lane)) => self.invalidate(
                &[lane.capture],
                Status::STREAM_CAPTURE_ISOLATION,
                "the event is outside the capture",
            ),
            (Record::Captured { capture, .. }, _) if !self.captures.contains_key(&capture) => {
                Err(stale_record())
            }
            (Record::Captured { capture, node }, _) => self.capture_wait(stream, capture, node),
        }
    }

    /// What a query or a synchronization of an event asks about.
    pub fn end_of_event(&mut self, event: Handle) -> Result<Point> {
        let point = match self.events.get(event)?.record.clone() {
            Record::Never => Point::default(),
            Record::Queued(point) => point,
            Record::Captured { capture, .. } => {
                if self.captures.contains_key(&capture) {
                    self.invalidate(
                        &[capture],
                        Status::CAPTURED_EVENT,
                        "the event was recorded in a capture",
                    )?;
                }
                return Err(stale_record());
            }
        };
        self.forbid_during_capture()?;
        Ok(point)
    }

    pub fn elapsed_milliseconds(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let (Some(from), Some(to)) = (self.events.get(start)?.time, self.events.get(end)?.time)
        else {
            return Err(Status::INVALID_HANDLE.blame(Kind::Invalid, "an event has no time"));
        };
        let points = [self.end_of_event(start)?, self.end_of_event(end)?];
        self.query(&points)?;
        Ok(to.duration_since(from).as_secs_f32() * 1e3)
    }
}

fn stale_record() -> Fault {
    Status::INVALID_VALUE
        .blame(Kind::Capture, "the event was last recorded in a capture that has ended")
}
