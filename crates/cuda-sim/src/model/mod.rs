//! The simulated machine, as plain data: nothing here blocks or starts a thread.
//!
//! Work is checked when it is queued and takes effect when it runs. The check uses vector clocks,
//! so it does not depend on the order that the schedule picks.

mod blas;
mod capture;
mod clock;
mod contents;
mod contexts;
mod events;
mod graphs;
mod handles;
mod history;
mod kernels;
mod mapping;
mod memory;
mod pinned;
mod pools;
mod prices;
mod queues;
mod streams;
mod work;

use std::collections::BTreeMap;

pub use blas::{Matrix, Product};
pub use capture::CaptureMode;
pub use clock::Point;
pub use contexts::ContextId;
pub use handles::Handle;
pub use history::Mode;
pub use mapping::GRANULE;
pub use memory::{Backing, Route};
pub use queues::Job;
pub use streams::{LEGACY, slot_of};
pub use work::{HostFunction, Work};

use crate::config::{Config, MAX_DEVICES, Setup};
use crate::failure::Failure;
use crate::status::Status;
use crate::violation::{Kind, Violation};
use handles::{Table, Tag};

/// Violations beyond this many are counted but not kept: one bug can cause millions.
const KEPT_VIOLATIONS: usize = 1000;

/// The thread that makes a call.
#[derive(Clone, Copy, Default)]
pub struct Caller {
    pub thread: u64,
    pub context: Option<ContextId>,
    pub mode: CaptureMode,
    pub call: &'static str,
}

/// Running totals since the last reset.
#[derive(Default)]
pub struct Totals {
    pub memory_nanos: u64,
    pub host_waits: u64,
    pub injected: u64,
    pub violations: u64,
}

/// Every device, and all that the driver knows about them.
pub struct Machine {
    pub config: Config,
    /// How many resets came before.
    pub epoch: u64,
    pub caller: Caller,
    pub totals: Totals,
    pub violations: Vec<Violation>,
    pub failures: Vec<Failure>,
    pub devices: Vec<memory::Device>,
    pub queues: queues::Queues,
    /// How often each primary context is retained. It outlives a reset.
    retained: [u64; MAX_DEVICES],
    /// Apart from the schedule's, so that a rule does not change the order of streams.
    failure_random: fastrand::Rng,
    contexts: BTreeMap<ContextId, contexts::Context>,
    streams: streams::Streams,
    events: Table<events::Event>,
    captures: BTreeMap<Handle, capture::Capture>,
    graphs: Table<graphs::Graph>,
    executables: Table<graphs::Executable>,
    objects: Table<graphs::UserObject>,
    modules: Table<kernels::Module>,
    functions: Table<kernels::Function>,
    blas: Table<Handle>,
    space: memory::Space,
    reservations: BTreeMap<u64, u64>,
    physical: Table<mapping::Physical>,
    pools: Table<pools::Pool>,
    contents: contents::Contents,
    history: history::History,
}

impl Machine {
    pub fn new(Setup { config, failures }: Setup, epoch: u64) -> Self {
        Self {
            config,
            epoch,
            caller: Caller::default(),
            totals: Totals::default(),
            violations: Vec::new(),
            failures,
            devices: (0..config.devices).map(|_| memory::Device::new(config.capacity)).collect(),
            queues: queues::Queues::new(config.seed),
            retained: [0; MAX_DEVICES],
            failure_random: fastrand::Rng::with_seed(!config.seed),
            contexts: BTreeMap::new(),
            streams: streams::Streams::default(),
            events: Table::new(Tag::Event, epoch),
            captures: BTreeMap::new(),
            graphs: Table::new(Tag::Graph, epoch),
            executables: Table::new(Tag::Executable, epoch),
            objects: Table::new(Tag::UserObject, epoch),
            modules: Table::new(Tag::Module, epoch),
            functions: Table::new(Tag::Function, epoch),
            blas: Table::new(Tag::Blas, epoch),
            space: memory::Space::new(),
            reservations: BTreeMap::new(),
            physical: Table::new(Tag::Memory, epoch),
            pools: Table::new(Tag::Pool, epoch),
            contents: contents::Contents::default(),
            history: history::History::default(),
        }
    }

    /// Forgets everything but the primary contexts. Queued work is dropped.
    pub fn reset(&mut self, setup: Setup) {
        *self = Self { retained: self.retained, ..Self::new(setup, self.epoch + 1) };
    }

    /// Records that the current call broke a rule.
    pub fn report(&mut self, kind: Kind, message: impl AsRef<str>) {
        let violation =
            Violation { kind, message: format!("{}: {}", self.caller.call, message.as_ref()) };
        if self.config.fatal {
            eprintln!("cuda-sim: {violation}");
            std::process::abort();
        }
        self.totals.violations += 1;
        if self.violations.len() < KEPT_VIOLATIONS {
            self.violations.push(violation);
        }
    }

    /// The error with which a rule fails the current call. Every rule counts the call.
    pub fn injected_failure(&mut self) -> Option<Status> {
        let strikes = self
            .failures
            .iter_mut()
            .map(|rule| rule.strikes(self.caller.call, &mut self.failure_random));
        let status = strikes.fold(None, Option::or);
        self.totals.injected += u64::from(status.is_some());
        status
    }

    /// A total, or how many objects of a sort are alive.
    pub fn stat(&self, name: &str) -> Option<u64> {
        let regions = |wanted: fn(&Backing) -> bool| {
            self.space.regions.values().filter(move |it| wanted(&it.backing))
        };
        let count = match name {
            "memory_nanos" => return Some(self.totals.memory_nanos),
            "host_waits" => return Some(self.totals.host_waits),
            "injected" => return Some(self.totals.injected),
            "violations" => return Some(self.totals.violations),
            "pinned_bytes" => {
                return Some(regions(Backing::is_host).map(|region| region.size).sum());
            }
            "pending" => self.queues.pending(),
            "streams" => self.streams.created(),
            "events" => self.events.len(),
            "graphs" => self.graphs.len() + self.executables.len(),
            "handles" => self.physical.len(),
            "reservations" => self.reservations.len(),
            "mappings" => regions(|it| matches!(it, Backing::Mapping { .. })).count(),
            "allocations" => {
                regions(|it| matches!(it, Backing::Block { .. } | Backing::Pooled { .. })).count()
            }
            _ => {
                let (name, ordinal) = name.split_once(':')?;
                let device = self.devices.get(ordinal.parse::<usize>().ok()?)?;
                return match name {
                    "physical_bytes" => Some(device.used),
                    "peak_physical_bytes" => Some(device.peak),
                    _ => None,
                };
            }
        };
        Some(count as u64)
    }
}
