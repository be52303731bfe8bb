//! Stream capture, and the calls that it forbids.

use super::clock::{Clock, Stamp};
use super::graphs::{Graph, Node};
use super::streams::{Flavor, Stream};
use super::{ContextId, Handle, Machine, Work};
use crate::status::{Result, Status, invalid};
use crate::violation::Kind;

/// `CUstreamCaptureMode`.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum CaptureMode {
    #[default]
    Global,
    ThreadLocal,
    Relaxed,
}

impl CaptureMode {
    pub fn of(mode: u32) -> Result<Self> {
        let modes = [Self::Global, Self::ThreadLocal, Self::Relaxed];
        modes
            .get(mode as usize)
            .copied()
            .ok_or_else(|| invalid(format!("unknown capture mode {mode}")))
    }
}

/// One stream's part in a capture, which is known by its graph. The stream that began it is lane 0.
#[derive(Clone, Copy)]
pub struct Lane {
    pub capture: Handle,
    index: usize,
}

pub struct Capture {
    mode: CaptureMode,
    thread: u64,
    context: ContextId,
    invalidated: bool,
    nodes: Vec<Node>,
    /// For each node, and for the end of each lane, the work that it follows.
    node_clocks: Vec<Clock>,
    lane_clocks: Vec<Clock>,
    /// All the work, which lane 0 must follow in the end.
    work: Clock,
}

impl Capture {
    pub fn last_node(&self) -> usize {
        self.nodes.len() - 1
    }

    fn add(&mut self, node: Node) -> Result {
        if self.invalidated {
            return Err(Status::STREAM_CAPTURE_INVALIDATED.into());
        }
        let clock = &mut self.lane_clocks[node.lane];
        node.after.into_iter().for_each(|after| clock.join(&self.node_clocks[after]));
        if !matches!(node.work, Work::Marker) {
            let stamp = Stamp { queue: node.lane, number: self.nodes.len() as u64 + 1 };
            clock.add(stamp);
            self.work.add(stamp);
        }
        self.node_clocks.push(clock.clone());
        self.nodes.push(node);
        Ok(())
    }
}

impl Machine {
    pub fn is_capturing(&self) -> bool {
        !self.captures.is_empty()
    }

    pub fn begin_capture(&mut self, stream: Stream, mode: CaptureMode) -> Result {
        if stream.flavor == Flavor::Legacy {
            return Err(Status::STREAM_CAPTURE_UNSUPPORTED
                .blame(Kind::Capture, "the legacy stream cannot be captured"));
        } else if stream.lane.is_some() {
            return Err(
                Status::ILLEGAL_STATE.blame(Kind::Capture, "the stream is being captured already")
            );
        }
        let graph = self.graphs.insert(Graph::default());
        let capture = Capture {
            mode,
            thread: self.caller.thread,
            context: stream.context,
            invalidated: false,
            nodes: Vec::new(),
            node_clocks: Vec::new(),
            lane_clocks: Vec::new(),
            work: Clock::default(),
        };
        self.captures.insert(graph, capture);
        self.add_lane(stream, graph);
        Ok(())
    }

    fn add_lane(&mut self, stream: Stream, capture: Handle) -> Lane {
        let clocks = &mut self.capture(capture).lane_clocks;
        let lane = Lane { capture, index: clocks.len() };
        clocks.push(Clock::default());
        self.streams.live.insert(stream.handle, Stream { lane: Some(lane), ..stream });
        lane
    }

    fn capture(&mut self, capture: Handle) -> &mut Capture {
        self.captures.get_mut(&capture).expect("a lane ends with its capture")
    }

    pub fn end_capture(&mut self, stream: Stream) -> Result<Handle> {
        let lane = stream.lane.ok_or(
            Status::ILLEGAL_STATE.blame(Kind::Capture, "the stream is not being captured"),
        )?;
        let (graph, capture) = (lane.capture, &self.captures[&lane.capture]);
        let fault = if lane.index != 0 {
            self.capture(graph).invalidated = true;
            return Err(Status::STREAM_CAPTURE_UNMATCHED
                .blame(Kind::Capture, "another stream began the capture"));
        } else if capture.mode != CaptureMode::Relaxed && capture.thread != self.caller.thread {
            Status::STREAM_CAPTURE_WRONG_THREAD
                .blame(Kind::Capture, "another thread began the capture")
        } else if capture.invalidated {
            Status::STREAM_CAPTURE_INVALIDATED.into()
        } else if !capture.lane_clocks[0].includes(&capture.work) {
            Status::STREAM_CAPTURE_UNJOINED
                .blame(Kind::Capture, "a stream has not rejoined the capture")
        } else {
            self.graphs.get_mut(graph)?.nodes = self.stop_capture(graph).into();
            return Ok(graph);
        };
        self.abandon_capture(graph);
        Err(fault)
    }

    fn stop_capture(&mut self, capture: Handle) -> Vec<Node> {
        for stream in self.streams.live.values_mut() {
            stream.lane.take_if(|lane| lane.capture == capture);
        }
        self.captures.remove(&capture).map_or(Vec::new(), |capture| capture.nodes)
    }

    pub(super) fn abandon_capture(&mut self, capture: Handle) {
        self.stop_capture(capture);
        if let Ok(graph) = self.graphs.remove(capture) {
            self.release_objects(graph.objects);
        }
    }

    /// A stream's `CUstreamCaptureStatus`, and the graph that it is capturing.
    pub fn capture_status(&self, stream: Stream) -> Result<(u32, Handle)> {
        match stream.lane {
            Some(lane) => {
                Ok((1 + u32::from(self.captures[&lane.capture].invalidated), lane.capture))
            }
            None if self.implied_by(stream).any(|it| it.lane.is_some()) => {
                Err(Status::STREAM_CAPTURE_IMPLICIT.into())
            }
            None => Ok((0, Handle::NULL)),
        }
    }

    pub(super) fn capture_work(&mut self, lane: Lane, work: Work) -> Result {
        self.capture(lane.capture).add(Node { lane: lane.index, work, after: None, event: None })
    }

    pub(super) fn capture_external_wait(&mut self, lane: Lane, event: Handle) -> Result {
        self.capture(lane.capture).add(Node {
            lane: lane.index,
            work: Work::Marker,
            after: None,
            event: Some(event),
        })
    }

    /// Makes `stream` wait for a node of a capture, which it joins.
    pub(super) fn capture_wait(&mut self, stream: Stream, capture: Handle, node: usize) -> Result {
        let lane = match stream.lane {
            Some(lane) if lane.capture == capture => lane,
            Some(lane) => {
                return self.invalidate(
                    &[capture, lane.capture],
                    Status::STREAM_CAPTURE_MERGE,
                    "two captures meet",
                );
            }
            None if stream.flavor == Flavor::Legacy => {
                return self.invalidate(
                    &[capture],
                    Status::STREAM_CAPTURE_IMPLICIT,
                    "the legacy stream cannot join",
                );
            }
            None => self.add_lane(stream, capture),
        };
        self.capture(capture).add(Node {
            lane: lane.index,
            work: Work::Marker,
            after: Some(node),
            event: None,
        })
    }

    /// Breaks `captures` and fails, unless there are none.
    pub(super) fn invalidate(&mut self, captures: &[Handle], status: Status, why: &str) -> Result {
        captures.iter().for_each(|&capture| self.capture(capture).invalidated = true);
        if captures.is_empty() { Ok(()) } else { Err(status.blame(Kind::Capture, why)) }
    }

    fn forbid(&mut self, why: &str, forbids: impl Fn(&Capture) -> bool) -> Result {
        let captures: Vec<Handle> =
            self.captures.iter().filter(|(_, it)| forbids(it)).map(|(&it, _)| it).collect();
        self.invalidate(&captures, Status::STREAM_CAPTURE_UNSUPPORTED, why)
    }

    /// For the calls that `cuda.h` terms potentially unsafe, which only relaxed mode allows.
    pub fn forbid_during_capture(&mut self) -> Result {
        let caller = self.caller;
        self.forbid("a capture is under way, and the thread is not in relaxed mode", |capture| {
            match (caller.mode, capture.mode) {
                (CaptureMode::Relaxed, _) | (_, CaptureMode::Relaxed) => false,
                (CaptureMode::Global, CaptureMode::Global) => true,
                _ => capture.thread == caller.thread,
            }
        })
    }

    pub fn forbid_on_captured(&mut self, stream: Stream) -> Result {
        let capture = stream.lane.map(|lane| lane.capture);
        self.invalidate(
            capture.as_slice(),
            Status::STREAM_CAPTURE_UNSUPPORTED,
            "the stream is being captured",
        )
    }

    pub fn forbid_in_captured(&mut self, context: ContextId) -> Result {
        self.forbid("a stream of the context is being captured", |capture| {
            capture.context == context
        })
    }
}
