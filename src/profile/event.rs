//! What a profile and a trace are made of.

use std::sync::Arc;
use std::time::Duration;

use crate::Device;

/// One thing that happened, and the totals just after it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    pub action: Action,
    /// How long after the start. Events are in order of cause and effect, so the times of two
    /// threads' neighbouring events can be the other way round.
    pub time: Option<Duration>,
    /// The [scopes](super::scope) that the thread was in, outermost first, joined by `/`.
    pub tag: Option<Arc<str>>,
    /// Where the block was.
    pub address: Option<u64>,
    /// Bytes now live on the event's device, counting only blocks allocated since the start.
    /// For a step, on all devices. A trace does not store this: its reader adds it up.
    pub live: u64,
    /// Bytes that the allocator now holds on the event's device, in use or not.
    pub reserved: Option<u64>,
}

impl Event {
    /// An event with no details, for a [`Writer`](super::trace::Writer).
    pub fn new(action: Action) -> Self {
        Self { action, time: None, tag: None, address: None, live: 0, reserved: None }
    }
}

/// What an [`Event`] records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// A block was allocated.
    Alloc(Block),
    /// A block was freed. It is described as it was when allocated.
    Free(Block),
    /// A request failed.
    OutOfMemory {
        /// How much was asked for.
        bytes: u64,
        /// The stream it was for.
        stream: u64,
        /// The device it was for.
        device: Device,
    },
    /// A step of the program began: a batch, a request, a token.
    Step,
}

/// One allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// Its name in the trace. No two live blocks have the same.
    pub id: u64,
    /// Its size as requested, which may be 0.
    pub bytes: u64,
    /// The stream it was allocated on; 0 is the default stream.
    pub stream: u64,
    /// Where it is.
    pub device: Device,
    /// An index for keeping your own data on live blocks in a `Vec`: one that a freed block gave
    /// up, or else the lowest never used. A trace does not store this: its reader assigns it.
    pub slot: usize,
}

impl Block {
    /// A block on the host's default stream, for a [`Writer`](super::trace::Writer).
    pub fn new(id: u64, bytes: u64) -> Self {
        Self { id, bytes, stream: 0, device: Device::Host, slot: 0 }
    }
}
