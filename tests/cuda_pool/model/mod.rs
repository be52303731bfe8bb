//! A shadow model of a device pool, on the simulator. Seeded tests run it, and so does the fuzzer.
//!
//! Every block is written on each stream that uses it, so the simulator sees any reuse that is out of
//! order. The model checks the rest: that blocks are apart and keep their bytes, that no graph's memory
//! is given away, that the counters are right, that each error has a cause, and that nothing leaks.

mod blocks;
mod graphs;
mod streams;

use std::slice::Iter;
use std::thread;

use cuda_sim::{Config, Failure, Schedule, Sim};
use tensalloc::cuda::Pool;
use tensalloc::storage::Error;

use self::blocks::Held;
use self::graphs::Recorded;
use self::streams::{Line, SLOTS};

/// An action, a stream, an argument, and how the call is made. Every value is valid.
pub type Step = [u8; 4];

const MIB: usize = 1 << 20;
const CAPACITY: usize = 256 * MIB;

struct World<'a> {
    sim: &'a Sim,
    blocks: Vec<Held>,
    graphs: Vec<Recorded>,
    lines: Vec<Line>,
    pool: Pool,
    /// The pools whose streams are strangers: on the same device, and on its peer.
    neighbours: [Pool; 2],
    has_range: bool,
    may_fail: bool,
    may_wait: bool,
    limit: Option<usize>,
    /// The last byte of the step in progress.
    manner: u8,
    serial: usize,
}

/// Runs `steps` on the machine that `style` picks. `sabotage` is in force throughout.
pub fn run(style: u8, steps: &[Step], sabotage: Option<Failure>) {
    let schedules = [Schedule::Manual, Schedule::Random, Schedule::Lag(8), Schedule::Manual];
    let config = Config {
        capacity: CAPACITY as u64,
        schedule: schedules[usize::from(style & 3)],
        vmm: style & 0b1100 != 0b1100,
        seed: style.into(),
        ..Config::default()
    };
    let sim = Sim::new(config);
    let may_fail = style & 16 != 0 && sabotage.is_none();
    sabotage.into_iter().for_each(|failure| sim.fail(failure));
    let mut world = World {
        sim: &sim,
        blocks: Vec::new(),
        graphs: Vec::new(),
        lines: Vec::new(),
        pool: Pool::new(0).unwrap(),
        neighbours: [0, 1].map(|ordinal| Pool::new(ordinal).unwrap()),
        has_range: config.vmm,
        may_fail,
        may_wait: true,
        limit: None,
        manner: 0,
        serial: 0,
    };
    world.lines = (0..SLOTS).map(|slot| world.open(slot)).collect();
    world.take_steps(&mut steps.iter(), usize::MAX);
    world.finish();

    let left = sim.stats();
    // What the driver refuses to take back is lost, and with a graph, so is its memory.
    if left.graphs == 0 {
        assert_eq!([left.mappings, left.reservations, left.allocations], [0; 3], "{left:?}");
    }
    if left.injected == 0 {
        assert_eq!([left.handles, left.events, left.streams, left.graphs], [0; 4], "{left:?}");
    }
}

impl World<'_> {
    fn take_steps(&mut self, steps: &mut Iter<'_, Step>, count: usize) {
        for _ in 0..count {
            let Some(&[action, slot, argument, manner]) = steps.next() else { return };
            let (slot, argument) = (usize::from(slot) % SLOTS, usize::from(argument));
            let waits = self.pool.stats().stream_waits;
            self.manner = manner;
            match action % 64 {
                0..12 => self.allocate(slot, argument, false),
                12..20 => self.allocate(slot, argument, true),
                20..36 => self.free(argument),
                36..46 => self.write(argument, slot),
                46 => self.resize(argument, slot),
                47..50 => self.capture(slot, argument, steps),
                50..52 => self.launch(argument),
                52..54 => self.drop_graph(argument),
                54..56 => self.replace(slot),
                56 => self.race(slot, argument),
                57 => _ = self.call(|pool| Ok(pool.trim())),
                58 => self.set_limit(argument),
                59 => {
                    self.may_wait = argument & 3 != 0;
                    self.pool.set_stream_waits(self.may_wait);
                    continue;
                }
                60 => self.sim.advance(argument as u64),
                61 => self.check_contents(),
                _ => {
                    let _entered = self.lines[slot].context.enter().unwrap();
                    self.sim.complete_stream(self.lines[slot].driver().handle());
                }
            }
            self.sim.tick();
            // A capture's steps may have changed the setting.
            let is_capture = (47..50).contains(&(action % 64));
            assert!(self.may_wait || is_capture || self.pool.stats().stream_waits == waits);
            self.check();
        }
    }

    /// The driver calls that fail in this step, if any do.
    fn failure(&self) -> Option<Failure> {
        // Nothing can make up for a context or a mode that is not restored, or for a block that the
        // driver will not take back.
        let any = Failure::any().except("cuCtxPopCurrent,cuThreadExchange*,cuMemFree");
        let nth = u64::from(self.manner & 31) + 1;
        match self.manner >> 5 {
            _ if !self.may_fail => None,
            4 => Some(any.nth(nth)),
            5 => Some(any.except("cuCtx*").nth(nth / 2 + 1)),
            6 => Some(any.nth(nth / 2 + 1).onwards()),
            _ => None,
        }
    }

    /// Calls the pool in this step's manner. `Ok(None)` is an error that an injected failure explains.
    fn call<T: Send>(
        &self,
        call: impl FnOnce(&Pool) -> Result<T, Error> + Send,
    ) -> Result<Option<T>, Error> {
        let (failure, pool) = (self.failure(), &self.pool);
        let injected = failure.clone().map(|failure| {
            self.sim.fail(failure);
            self.sim.stats().injected
        });
        let result = match self.manner >> 5 {
            7 => thread::scope(|scope| scope.spawn(|| call(pool)).join().unwrap()),
            _ => call(pool),
        };
        injected.inspect(|_| self.sim.stop_failing());
        match result {
            Err(_) if injected.is_some_and(|before| self.sim.stats().injected > before) => Ok(None),
            result => result.map(Some),
        }
    }

    fn set_limit(&mut self, argument: usize) {
        let limit = (argument < 96).then_some(argument * 2 * MIB);
        self.limit = limit;
        _ = self.call(|pool| {
            pool.set_limit(limit);
            Ok(())
        });
    }

    fn check(&self) {
        self.sim.assert_clean();
        self.pool.check();
        let stats = self.pool.stats();
        assert_eq!(stats.live, self.blocks.iter().map(Held::taken).sum());
        assert!(stats.resident <= stats.peak);
        assert!(stats.resident as u64 <= self.sim.physical_bytes(0));
    }

    fn finish(mut self) {
        self.manner = 0;
        self.check_contents();
        while !self.blocks.is_empty() {
            self.free(0);
        }
        self.graphs.clear();
        self.sim.complete();
        self.pool.trim();
        self.check();
        // A graph that the driver refused to destroy keeps its memory.
        if self.sim.stats().graphs == 0 {
            assert_eq!(self.pool.stats().resident, 0, "{:?}", self.pool.segments());
        }
    }
}
