//! An operating system that can pretend to be any machine, and fail any call.
//!
//! It panics when the heap touches an address that is lost, unmapped or in a live block.

mod calls;
mod ledger;
mod memory;
mod residency;

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use fastrand::Rng;
use tensalloc_heap::internal::heap::{
    Extent, HUGE_PAGE, Kernel, MoveError, Os, PAGE, REGION, Room,
};

use self::ledger::Ledger;
use self::memory::Memory;
use self::residency::Residency;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
pub const GIB: usize = 1 << 30;
pub const HUGE_PAGE_BYTES: usize = HUGE_PAGE * PAGE;
/// The most that a model's program holds, by which the machine is sized. It is whole regions of the page
/// map, and 1 GiB for the heap as it ships.
pub const PROGRAM_BYTES: usize = (32 * HUGE_PAGE).next_multiple_of(REGION) * PAGE;

/// What the fake pretends. A test may change it between calls.
#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub can_move: bool,
    /// As after `mlockall`.
    pub locked: bool,
    /// As `ulimit -v`, in bytes.
    pub address_space: usize,
    /// Whether new mappings get no room to grow.
    pub packed: bool,
    /// The heap's share of `vm.max_map_count`.
    pub mappings: usize,
    pub room: Option<Room>,
    /// The eighths of each block that the program fills, from its start.
    pub written: u8,
    /// Whether the kernel says what is resident, as `/proc` does.
    pub tells: bool,
    /// Whether a scan calls every page resident, which no kernel does. It blinds the heap's prover.
    pub hides_absence: bool,
    /// Of every 256 calls, how many fail.
    pub failures: u8,
    /// Which calls may: a bit for each [`Call`].
    pub failing: u16,
    /// Fails one move, after this many have succeeded.
    pub failing_move: Option<(usize, MoveError)>,
    /// Whether real threads share the heap. Calls then let the others run, as slow system calls would.
    pub threaded: bool,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            can_move: true,
            locked: false,
            address_space: usize::MAX,
            packed: false,
            mappings: 30_000,
            room: None,
            written: 8,
            tells: true,
            hides_absence: false,
            failures: 0,
            failing: u16::MAX,
            failing_move: None,
            threaded: false,
        }
    }
}

/// The calls that can fail.
#[derive(Clone, Copy)]
enum Call {
    Create,
    Map,
    MapAt,
    Unmap,
    Purge,
    Remap,
    Advise,
    Move,
    Scan,
    Probe,
    Measure,
    Split,
    Fence,
}

/// What has happened so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Calls that could have failed.
    pub calls: usize,
    pub injected: usize,
    /// Requests for memory or addresses that were turned down, for any reason.
    pub denied: usize,
    pub moves: usize,
    /// Moves that answered `Split`.
    pub splits: usize,
    /// Moves and remaps that lost their destination.
    pub losses: usize,
    pub remaps: usize,
    pub purged_bytes: usize,
    pub copied_bytes: usize,
    /// Times that huge pages were granted.
    pub huge: usize,
    /// Times that the heap found few mappings to spare.
    pub crowded: usize,
    /// Pages that a scan found absent.
    pub absent: usize,
    /// Pages in which a probe found data.
    pub proofs: usize,
    /// Fences on all threads, each of which precedes a theft from bins.
    pub fences: usize,
}

pub struct State {
    pub machine: Machine,
    pub counts: Counts,
    pub ledger: Ledger,
    pub residency: Residency,
    pub dead_threads: HashSet<u64>,
    /// For each block that is mapped apart, by its address: what rounding to frames has added.
    pub padding: HashMap<usize, usize>,
    /// Each piece of metadata, with the function that destroys it.
    pub metadata: Vec<(Extent, unsafe fn(usize))>,
    rng: Rng,
}

impl State {
    /// Counts a call, and says whether it is to fail.
    fn fails(&mut self, call: Call) -> bool {
        let Machine { failures, failing, .. } = self.machine;
        let fails = failing >> call as u8 & 1 != 0 && self.rng.u8(..) < failures;
        self.counts.calls += 1;
        self.counts.injected += usize::from(fails);
        fails
    }

    /// The same for a question about what is resident.
    fn tells(&mut self, call: Call) -> bool {
        !self.fails(call) && self.machine.tells
    }

    /// Records that the program writes to each page of `extent`.
    pub fn fill(&mut self, extent: Extent) {
        self.residency.write(extent, &self.ledger);
    }

    /// The same, if it writes only zeros.
    pub fn fill_with_zeros(&mut self, extent: Extent) {
        self.residency.write_zeros(extent, &self.ledger);
    }

    fn has_addresses(&self, len: usize) -> bool {
        let metadata: usize = self.metadata.iter().map(|(extent, _)| extent.len).sum();
        self.machine.address_space == usize::MAX
            || self.ledger.mapped_bytes() + metadata + len <= self.machine.address_space
    }
}

thread_local! {
    static THREAD: Cell<u64> = const { Cell::new(1) };
}

/// Makes the calling thread go by `name` from now on.
pub fn name_thread(name: u64) {
    THREAD.set(name);
}

pub struct FakeOs {
    pub memory: Memory,
    page_size: usize,
    state: Mutex<State>,
}

impl FakeOs {
    pub fn new(seed: u64, page_size: usize, machine: Machine) -> Self {
        let (memory, page_size) = (Memory::new(seed), page_size.max(Kernel.page_size()));
        let state = State {
            machine,
            counts: Counts::default(),
            ledger: Ledger::new(memory.start),
            residency: Residency::new(memory.start, page_size),
            dead_threads: HashSet::new(),
            padding: HashMap::new(),
            metadata: Vec::new(),
            rng: Rng::with_seed(seed),
        };
        Self { memory, page_size, state: Mutex::new(state) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        // One thread's panic is the finding. The others should not bury it.
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn counts(&self) -> Counts {
        self.state().counts
    }

    pub fn machine(&self) -> Machine {
        self.state().machine
    }

    /// The state, at the start of a system call.
    fn enter(&self) -> MutexGuard<'_, State> {
        if self.machine().threaded {
            std::thread::yield_now();
        }
        self.state()
    }
}

impl Drop for FakeOs {
    fn drop(&mut self) {
        for (extent, destroy) in self.state().metadata.drain(..) {
            // SAFETY: the heap that used the metadata is going too.
            unsafe { destroy(extent.addr) };
        }
    }
}
