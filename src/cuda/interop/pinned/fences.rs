//! What must be over before a pinned block is reused.

use std::sync::Arc;

use crate::cuda::driver::{Context, Event, GraphLife, Marker, StreamRef};
use crate::cuda::interop::streams;
use crate::cuda::pool::driver_stream;
use crate::storage::{Error, Stream};

/// Stands for the stream of a block whose every use is tracked by other means.
struct NoStream;

pub fn no_stream() -> Stream {
    Stream::new(Arc::new(NoStream))
}

enum Fence {
    /// All the work that the stream has been given by the time that the block is freed.
    Stream(Stream),
    Event(Event),
    Marker(Marker),
    /// A graph's life.
    Graph {
        capture: u64,
        life: GraphLife,
    },
    /// Work whose event could not be recorded, on a stream that may be gone.
    Device,
}

/// Whether to wait for work, or only to ask.
#[derive(Clone, Copy, PartialEq)]
pub enum Patience {
    Ask,
    Wait,
}

/// One block's fences. `context` is always the pool's.
#[derive(Default)]
pub struct Fences {
    fences: Vec<Fence>,
    /// The stream that is ordered after all the others.
    last: Option<Stream>,
}

impl Fences {
    /// For a new block, which no earlier work uses.
    pub fn new(context: Context, stream: &Stream) -> Result<Self, Error> {
        let mut fences = Self::default();
        if stream.downcast_ref::<NoStream>().is_none() {
            fences.add_use(context, stream)?;
        }
        Ok(fences)
    }

    /// Orders `stream` after the block's other streams, and the block's reuse after it.
    pub fn add_use(&mut self, context: Context, stream: &Stream) -> Result<(), Error> {
        let user = driver_stream(context, stream)?;
        // Its event would be recorded later, by a thread that has another stream of that name.
        if user.is_per_thread() && stream.as_raw().is_none() {
            return Err(Error::Unsupported("pinned storage on the per-thread default stream"));
        }
        let capturing = self.hold_for_capture(user)?;
        if self.last.as_ref() == Some(stream) {
            return Ok(());
        }
        if !capturing && !user.belongs()? {
            return Err(Error::Unsupported("a raw stream of another device or context"));
        }
        let mut known = false;
        for fence in &self.fences {
            match fence {
                Fence::Stream(other) if other == stream => known = true,
                Fence::Stream(other) => streams::order(user, driver_stream(context, other)?)?,
                _ => {}
            }
        }
        if !known {
            self.fences.push(Fence::Stream(stream.clone()));
        }
        self.last = Some(stream.clone());
        Ok(())
    }

    pub fn add_marker(&mut self, marker: Marker) {
        self.fences.push(Fence::Marker(marker));
    }

    /// If `stream` is capturing, keeps the block for its graph, and says so.
    pub fn hold_for_capture(&mut self, stream: StreamRef<'_>) -> Result<bool, Error> {
        let Some(capture) = stream.capture()? else {
            return Ok(false);
        };
        let is_held = |id| {
            self.fences
                .iter()
                .any(|it| matches!(it, Fence::Graph { capture, .. } if *capture == id))
        };
        // A capture with no id will never be a graph.
        if let Some(capture) = capture.id.filter(|&id| !is_held(id)) {
            self.fences.push(Fence::Graph { capture, life: stream.graph_life()? });
        }
        Ok(true)
    }

    /// Whether a graph that uses the block can still be launched, or is running.
    pub fn is_captured(&mut self, context: Context) -> bool {
        let is_graph = |fence: &Fence| matches!(fence, Fence::Graph { .. });
        self.fences.retain_mut(|fence| {
            !is_graph(fence) || !is_over(context, fence, Patience::Ask).unwrap_or(false)
        });
        self.fences.iter().any(is_graph)
    }

    /// Lets go of the raw streams, which their owner may destroy once the block is freed. Only they
    /// cost a driver call here.
    pub fn close(&mut self, context: Context) {
        self.last = None;
        self.fences.retain_mut(|fence| match fence {
            Fence::Stream(stream) if stream.as_raw().is_some_and(|handle| !handle.is_null()) => {
                match pin_down(context, stream) {
                    Ok(Some(next)) => *fence = next,
                    Ok(None) => return false,
                    Err(_) => *fence = Fence::Device,
                }
                true
            }
            _ => true,
        });
    }

    /// Whether the block, which has been freed, can be reused. What cannot be found out is not over.
    pub fn are_over(&mut self, context: Context, patience: Patience) -> bool {
        self.fences.retain_mut(|fence| !is_over(context, fence, patience).unwrap_or(false));
        self.fences.is_empty()
    }
}

/// An event behind the work that is on `stream` now; `None` if there is none.
fn pin_down(context: Context, stream: &Stream) -> Result<Option<Fence>, Error> {
    let stream = driver_stream(context, stream)?;
    if stream.is_capturing()? {
        return Err(Error::Unsupported("marking the work from before a capture"));
    }
    if stream.is_idle()? {
        return Ok(None);
    }
    let event = Event::new(stream.context())?;
    event.record(stream)?;
    Ok(Some(Fence::Event(event)))
}

fn is_over(context: Context, fence: &mut Fence, patience: Patience) -> Result<bool, Error> {
    let look = |event: &Event| match patience {
        Patience::Ask => event.is_complete(),
        Patience::Wait => event.synchronize().map(|()| true),
    };
    Ok(match fence {
        Fence::Stream(stream) => match pin_down(context, stream)? {
            Some(next) => {
                *fence = next;
                patience == Patience::Wait && is_over(context, fence, patience)?
            }
            None => true,
        },
        Fence::Event(event) => look(event)?,
        Fence::Marker(marker) => marker.with(look)?,
        Fence::Graph { life, .. } => life.is_over(),
        Fence::Device => patience == Patience::Wait && context.synchronize().is_ok(),
    })
}
