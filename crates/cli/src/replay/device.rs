//! Performs a trace's calls on a device's pool.

use std::alloc::Layout;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io::BufRead;
use std::str::FromStr;
use std::time::Instant;

use anyhow::{Result, anyhow};
use tensalloc::Device;
use tensalloc::cuda::{Pool, PoolStream};
use tensalloc::profile::{self, Action};
use tensalloc::storage::{ALIGN, Allocator, Block, Error};

use super::device_summary::{Calls, DeviceSummary};
use super::summary::Size;
use crate::events::Events;
use crate::gpu::Simulator;
use crate::progress;

/// How many events later the simulator completes a block's write.
const LAG: u32 = 64;

const FILL: u8 = 0xA5;

/// Where a trace is replayed.
#[derive(Clone, Copy)]
pub enum Target {
    Host,
    Simulator,
    Card(u16),
}

impl FromStr for Target {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.parse() {
            Ok(Device::Host) => Ok(Self::Host),
            Ok(Device::Cuda(ordinal)) => Ok(Self::Card(ordinal)),
            _ if name == "sim" => Ok(Self::Simulator),
            _ => Err("write `cpu`, `sim`, or `cuda:N` with the GPU's index"),
        }
    }
}

pub struct Replayer {
    /// By slot, each with its stream's name. A block of no bytes takes no memory, and stays `None`.
    blocks: Vec<Option<(Block, u64)>>,
    streams: HashMap<u64, PoolStream>,
    pool: Pool,
    simulator: Option<Simulator>,
}

impl Replayer {
    /// On a simulated device of `capacity` bytes.
    pub fn simulated(capacity: Option<u64>) -> Result<Self> {
        let capacity = capacity.map(|bytes| format!(" capacity={bytes}")).unwrap_or_default();
        let simulator = Simulator::load(&format!("schedule=lag:{LAG}{capacity}"))?;
        Ok(Self::new(Pool::new(0)?, Some(simulator)))
    }

    /// On a card, of which the pool may hold `capacity` bytes.
    pub fn on_card(ordinal: u16, capacity: Option<u64>) -> Result<Self> {
        let pool = Pool::new(ordinal)?;
        pool.set_limit(capacity.and_then(|bytes| bytes.try_into().ok()));
        Ok(Self::new(pool, None))
    }

    fn new(pool: Pool, simulator: Option<Simulator>) -> Self {
        Self { blocks: Vec::new(), streams: HashMap::new(), pool, simulator }
    }

    pub fn forbid_stream_waits(&self) {
        self.pool.set_stream_waits(false);
    }

    pub fn replay(
        &mut self,
        mut events: Events<impl BufRead>,
        to_write: Option<u64>,
    ) -> Result<DeviceSummary> {
        let bar = progress::bar("replaying", to_write);
        let mut summary = DeviceSummary::default();
        let started = Instant::now();
        while let Some((event, line)) = events.next()? {
            summary.tally.count(&event.action, line);
            match event.action {
                Action::Alloc(block) => {
                    self.allocate(block).map_err(|error| explain(error, line))?
                }
                Action::Free(block) => self.free(block.slot),
                Action::Step => {
                    self.simulator.iter().for_each(Simulator::complete);
                    summary.calls_before_step.push(self.calls()?);
                    continue;
                }
                _ => continue,
            }
            self.simulator.iter().for_each(Simulator::tick);
            bar.set_position(summary.tally.allocated);
        }
        summary.calls = self.calls()?;
        self.streams.values().try_for_each(PoolStream::synchronize)?;
        summary.time = started.elapsed();
        let stats = self.pool.stats();
        (summary.stream_waits, summary.moves) = (stats.stream_waits, stats.moves);
        summary.peak_reserved = match &self.simulator {
            // The device's own books, which owe nothing to the pool's.
            Some(simulator) => simulator.check().and(simulator.stat(c"peak_physical_bytes:0"))?,
            None => stats.peak as u64,
        };
        Ok(summary)
    }

    fn calls(&self) -> Result<Calls> {
        Ok(match &self.simulator {
            Some(simulator) => Calls {
                count: simulator.stat(c"memory_calls")?,
                nanos: Some(simulator.stat(c"memory_nanos")?),
            },
            None => Calls { count: self.pool.stats().driver_calls, nanos: None },
        })
    }

    /// Allocates a block, and queues a write of all of it.
    fn allocate(&mut self, asked: profile::Block) -> Result<(), Error> {
        if self.blocks.len() <= asked.slot {
            self.blocks.resize_with(asked.slot + 1, || None);
        }
        let size = usize::try_from(asked.bytes).unwrap_or(usize::MAX);
        if size == 0 {
            return Ok(());
        }
        let layout = Layout::from_size_align(size, ALIGN)
            .map_err(|_| Error::InvalidLayout { size, align: ALIGN })?;
        let stream = match self.streams.entry(asked.stream) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.pool.stream()?),
        };
        let block = self.pool.allocate(layout, stream)?;
        let start = block.start();
        self.blocks[asked.slot] = Some((block, asked.stream));
        // SAFETY: the block is new, and is freed on this stream.
        unsafe { self.pool.fill(start, size, FILL, stream) }
    }

    fn free(&mut self, slot: usize) {
        if let Some((block, stream)) = self.blocks[slot].take() {
            // SAFETY: the pool made the block on this stream, and nothing else has its address.
            unsafe { self.pool.deallocate(block, &self.streams[&stream]) };
        }
    }
}

impl Drop for Replayer {
    fn drop(&mut self) {
        (0..self.blocks.len()).for_each(|slot| self.free(slot));
    }
}

fn explain(error: Error, line: u64) -> anyhow::Error {
    match error {
        Error::OutOfMemory(full) => anyhow!(
            "line {line}: the trace does not fit: the pool refused {} with {} live and {} cached; \
             set --capacity higher, or use a larger device",
            Size(full.requested as u64),
            Size(full.usage.live as u64),
            Size(full.usage.cached as u64),
        ),
        Error::InvalidLayout { size, .. } => {
            anyhow!("line {line}: the trace does not fit: no device holds {}", Size(size as u64))
        }
        error => anyhow::Error::new(error).context(format!("line {line}")),
    }
}
