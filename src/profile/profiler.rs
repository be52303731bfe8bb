//! Turns reports into events.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::time::Instant;
use std::{fmt, io, process};

use super::call::{Call, Extent};
use super::inbox::Items;
use super::ledger::Ledger;
use super::report::{PENDING, Report};
use super::trace::Writer;
use super::{Action, Block, Event};
use crate::sync::Relaxed;

/// Collects the storage events of every thread, until it is stopped or dropped.
///
/// One runs at a time. Frees of blocks that are older than it are left out. In a forked child it
/// is stopped and yields nothing, and the child may start its own.
///
/// It works on every device and platform. Its events are kept in memory, so they do not survive a
/// crash.
#[derive(Debug)]
#[must_use = "profiling stops when this is dropped"]
pub struct Profiler {
    /// The process in which this holds the inbox open, until it stops.
    owner: Option<u32>,
    started: Instant,
    ledger: Ledger,
    /// The live ids at each extent, oldest first: an arena and a block in it can share one.
    ids: HashMap<Extent, Vec<u64>>,
    next_id: u64,
}

impl Profiler {
    /// Starts profiling.
    pub fn start() -> Result<Self, AlreadyProfiling> {
        #[cfg(unix)]
        stop_in_forked_children();
        let started = Instant::now();
        if !PENDING.reports.open() {
            return Err(AlreadyProfiling);
        }
        PENDING.lost.store(0, Relaxed);
        let owner = Some(process::id());
        Ok(Self { owner, started, ledger: Ledger::default(), ids: HashMap::new(), next_id: 0 })
    }

    /// Takes the events since the last call, and goes on profiling. Ids and totals carry on too, so
    /// a long run can be written piece by piece to one [`Writer`].
    pub fn drain(&mut self) -> Profile {
        if self.owner != Some(process::id()) {
            return Profile::default();
        }
        self.collect(PENDING.reports.take())
    }

    /// Stops profiling, and returns the events not yet drained.
    pub fn stop(mut self) -> Profile {
        self.close().map(|reports| self.collect(reports)).unwrap_or_default()
    }

    fn close(&mut self) -> Option<Items<Report>> {
        (self.owner.take() == Some(process::id())).then(|| PENDING.reports.close())
    }

    fn collect(&mut self, reports: Items<Report>) -> Profile {
        let mut profile = Profile { events: Vec::new(), lost: PENDING.lost.swap(0, Relaxed) };
        let (mut for_events, mut for_blocks) = (Backoff::default(), Backoff::default());
        for Report { call, at, tag, reserved } in reports {
            if for_events.attempt(|| profile.events.try_reserve(1).ok()).is_none() {
                profile.lost += 1;
                // Or the block would count as live for the rest of the run.
                if let Call::Free(extent) = call {
                    self.free(extent);
                }
                continue;
            }
            let (action, address) = match call {
                Call::Alloc { extent, stream } => {
                    let block = for_blocks.attempt(|| self.alloc(extent, stream));
                    profile.lost += u64::from(block.is_none());
                    (block.map(Action::Alloc), Some(extent.address))
                }
                Call::Free(extent) => (self.free(extent).map(Action::Free), Some(extent.address)),
                Call::OutOfMemory { memory, stream, bytes } => {
                    let device = memory.device();
                    (Some(Action::OutOfMemory { bytes: bytes as u64, stream, device }), None)
                }
                Call::Step => (Some(Action::Step), None),
            };
            profile.events.extend(action.map(|action| Event {
                action,
                time: Some(at.saturating_duration_since(self.started)),
                tag,
                address: address.map(|address| address as u64),
                live: self.ledger.live(&action),
                reserved: reserved.map(|bytes| bytes as u64),
            }));
        }
        profile
    }

    /// `None` if there is no memory to track the block.
    fn alloc(&mut self, extent: Extent, stream: u64) -> Option<Block> {
        self.ids.try_reserve(1).ok()?;
        let ids = self.ids.entry(extent).or_default();
        ids.try_reserve_exact(1).ok()?;
        let block = Block::new(self.next_id, extent.bytes as u64);
        let block =
            self.ledger.alloc(Block { stream, device: extent.memory.device(), ..block }).ok()?;
        ids.push(block.id);
        self.next_id += 1;
        Some(block)
    }

    /// `None` if the block is older than the profiler.
    fn free(&mut self, extent: Extent) -> Option<Block> {
        // Not `entry`, which can allocate, and so abort.
        let ids = self.ids.get_mut(&extent)?;
        let id = ids.pop()?;
        if ids.is_empty() {
            self.ids.remove(&extent);
        }
        self.ledger.free(id)
    }
}

/// Asks for memory ever more seldom while there is none. A heap searches all that it holds before it
/// refuses, so asking for each report would take quadratic time.
#[derive(Default)]
struct Backoff {
    /// Failures in a row, skipped attempts included.
    failures: u64,
}

impl Backoff {
    fn attempt<T>(&mut self, call: impl FnOnce() -> Option<T>) -> Option<T> {
        let result = (self.failures == 0 || self.failures.is_power_of_two()).then(call).flatten();
        self.failures = if result.is_some() { 0 } else { self.failures + 1 };
        result
    }
}

impl Drop for Profiler {
    fn drop(&mut self) {
        self.close();
    }
}

// A fork that is under way misses handlers added later.
#[cfg(unix)]
crate::on_load::on_load!(stop_in_forked_children);

/// The thread that drains the inbox may not exist in a child, which would then fill it for ever.
#[cfg(unix)]
fn stop_in_forked_children() {
    use std::sync::atomic::AtomicBool;

    static REGISTERED: AtomicBool = AtomicBool::new(false);

    extern "C" fn in_child() {
        PENDING.reports.abandon();
    }

    // Not a `Once`, which a fork can leave locked. Threads that race register twice, harmlessly.
    if !REGISTERED.load(Relaxed) {
        // SAFETY: the handler only stores to an atomic.
        let status = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        REGISTERED.store(status == 0, Relaxed);
    }
}

/// What a [`Profiler`] collected.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Profile {
    /// The events of all threads. One that happened before another comes before it.
    pub events: Vec<Event>,
    /// How many events are missing because there was no memory to keep them.
    pub lost: u64,
}

impl Profile {
    /// Writes the events to a file as a trace, which `tensalloc replay` reads.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let mut writer = Writer::new(File::create(path)?)?;
        self.events.iter().try_for_each(|event| writer.write(event))?;
        writer.finish().map(drop)
    }
}

/// Another [`Profiler`] is running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AlreadyProfiling;

impl fmt::Display for AlreadyProfiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a profiler is already running in this process: stop it first")
    }
}

impl std::error::Error for AlreadyProfiling {}
