//! From a trace to buffers.

use std::collections::HashMap;

use tensalloc::plan::{Buffer, PlanError, Problem};
use tensalloc::profile::{Action, Block};

/// What tensor libraries give every tensor on the host, and a cache line.
const TRACE_ALIGNMENT: u64 = 64;

/// Turns the events of a trace into buffers.
///
/// Time is the number of the event, from 0. Buffers are 64-byte aligned, and one that is never
/// freed lives to the end. Streams are not considered: the trace's order is taken as the true one.
#[derive(Debug, Default)]
pub struct Lifetimes {
    now: u64,
    blocks: Vec<(Block, Buffer)>,
    /// From a live block's id to its place in `blocks`.
    live: HashMap<u64, usize>,
}

impl Lifetimes {
    /// Takes the next event, of any kind. Fails past [`Problem::MAX_BUFFERS`] allocations.
    pub fn record(&mut self, action: &Action) -> Result<(), PlanError> {
        match *action {
            Action::Alloc(_) if self.blocks.len() == Problem::MAX_BUFFERS => {
                return Err(PlanError::TooManyBuffers);
            }
            Action::Alloc(block) => {
                self.live.insert(block.id, self.blocks.len());
                let buffer = Buffer::new(self.now..u64::MAX, block.bytes);
                self.blocks.push((block, buffer.aligned(TRACE_ALIGNMENT)));
            }
            Action::Free(block) => {
                if let Some(index) = self.live.remove(&block.id) {
                    self.blocks[index].1.upper = self.now;
                }
            }
            _ => {}
        }
        self.now += 1;
        Ok(())
    }

    /// Every block with its buffer, in order of allocation. Each device needs a plan of its own.
    pub fn finish(mut self) -> Vec<(Block, Buffer)> {
        for (_, buffer) in &mut self.blocks {
            buffer.upper = buffer.upper.min(self.now);
        }
        self.blocks
    }
}
