//! A shadow model of a heap on a fake operating system. Proptest runs it, and so do the fuzzers.
//!
//! [`caller`] checks each block and [`fake`] each system call. The model adds what takes a view of
//! the whole: a request fails only for a reason, the limit holds, and in the end all goes back.
//!
//! Sizes follow from the heap's geometry, which is the shipped one in tests and a shrunken one in `fuzz/`.

mod actions;
pub mod caller;
pub mod fake;

use std::time::Duration;

use tensalloc_heap::internal::heap::{
    Cache, Clocks, Extent, Heap, HugePages, Local, PAGE, Room, SMALL_MAX, SPLITS_PER_COUNT,
};

use self::caller::{Block, Caller};
use self::fake::{Counts, FakeOs, GIB, HUGE_PAGE_BYTES, Machine, PROGRAM_BYTES};

/// An action, the thread that takes it, and two arguments. Every value is valid. The first step of
/// a run chooses the machine instead.
pub type Step = [u8; 4];

/// The threads of a run. The first never has a cache.
const THREADS: usize = 4;
/// Steps between checks of the whole heap, which cost more than most steps.
const CHECK_EVERY: usize = 6;
/// By how much a request may need more than its rounded size: a span, a kernel page at each end.
const OVERHEAD: usize = 32 * SMALL_MAX;

struct Model<'a> {
    heap: &'a Heap<FakeOs>,
    threads: [(u64, Caller<'a>); THREADS],
    last_name: u64,
    /// The caches of threads that died without releasing them.
    orphans: Vec<*const Cache>,
    blocks: Vec<Block>,
    limit: Option<usize>,
    huge_pages: HugePages,
    clocks: Clocks,
    has_reclaimer: bool,
    faults: bool,
    /// Something rare that happened, each time that it did.
    seen: Vec<&'static str>,
}

/// Runs `steps`, with or without system calls that fail at random. Returns the rare events seen.
pub fn run(steps: &[Step], faults: bool) -> Vec<&'static str> {
    let Some((&setup, steps)) = steps.split_first() else {
        return Vec::new();
    };
    let heap = Box::new(Heap::new(machine(setup, faults)));
    let mut model = Model {
        heap: &heap,
        threads: [(0, Caller::uncached(&heap)); THREADS],
        last_name: 0,
        orphans: Vec::new(),
        blocks: Vec::new(),
        limit: None,
        huge_pages: HugePages::Auto,
        clocks: Clocks { now: Duration::ZERO, cpu: Duration::ZERO },
        has_reclaimer: false,
        faults,
        seen: Vec::new(),
    };
    (1..THREADS).for_each(|thread| model.start_thread(thread));
    for chunk in steps.chunks(CHECK_EVERY) {
        chunk.iter().for_each(|&step| model.step(step));
        model.check();
    }
    model.finish()
}

fn machine([kernel, space, program, failures]: Step, faults: bool) -> FakeOs {
    let machine = Machine {
        can_move: kernel / 8 % 8 != 7,
        packed: kernel / 64 == 3,
        address_space: match space % 16 {
            13 => 12 * HUGE_PAGE_BYTES,
            14 => 64 * HUGE_PAGE_BYTES,
            15 => 256 * HUGE_PAGE_BYTES,
            _ => usize::MAX,
        },
        mappings: if space / 16 < 12 { 30_000 } else { SPLITS_PER_COUNT / 10 },
        written: [8, 8, 8, 8, 8, 5, 2, 0][usize::from(program % 8)],
        tells: program / 8 % 8 != 7,
        failures: if faults { 2 << (failures % 6) } else { 0 },
        ..Machine::default()
    };
    let page_size =
        ([1, 1, 1, 1, 1, 1, 4, 16][usize::from(kernel % 8)] * PAGE).min(HUGE_PAGE_BYTES / 2);
    let seed = u32::from_le_bytes([program, failures, kernel, space]);
    FakeOs::new(seed.into(), page_size, machine)
}

/// A cgroup that is roomy, tight or absent.
fn room(choice: u8) -> Option<Room> {
    let left = [Some(PROGRAM_BYTES / 2), Some(HUGE_PAGE_BYTES / 2), None][usize::from(choice % 3)]?;
    Some(Room { limit: PROGRAM_BYTES, left })
}

impl Model<'_> {
    fn counts(&self) -> Counts {
        self.heap.os().counts()
    }

    fn note(&mut self, event: &'static str, happened: bool) {
        self.seen.extend(happened.then_some(event));
    }

    /// Whether every purge since `before` has worked.
    fn could_purge(&self, before: Counts) -> bool {
        self.counts().injected == before.injected && !self.heap.os().machine().locked
    }

    fn step(&mut self, step: Step) {
        let (before, resident) = (self.counts(), self.heap.usage().resident);
        self.act(step);
        if let Some(limit) = self.limit.filter(|_| self.could_purge(before)) {
            let now = self.heap.usage().resident;
            assert!(now <= limit.max(resident), "grew from {resident} to {now}, past {limit}");
        }
    }

    /// Panics unless there was a reason to refuse `size` bytes in the call that began at `before`.
    fn assert_excused(&mut self, caller: Caller<'_>, size: usize, before: Counts) {
        if self.counts().denied > before.denied || size > 1024 * GIB {
            return self.note("a request refused by the kernel", true);
        }
        let Some(limit) = self.limit else { panic!("{size} bytes were refused for no reason") };
        self.heap.trim(caller.local);
        let needed = self.heap.usage().resident;
        assert!(
            needed + size + size / 16 + OVERHEAD > limit || !self.could_purge(before),
            "{size} bytes were refused with {needed} needed of {limit}"
        );
        self.note("a request refused by the limit", true);
        // Little else can happen under a limit that refuses everything.
        if self.seen.len().is_multiple_of(4) {
            self.limit = None;
            self.heap.set_limit(None, None);
        }
    }

    fn check(&mut self) {
        // SAFETY: a run has one real thread.
        let cold = unsafe { caller::check(self.heap, &self.blocks) };
        // Only in a span does a cold page have a block.
        let hollow = cold.iter().any(|extent| self.heap.usable_size(extent.addr).is_some());
        self.note("a hollowed span", hollow);
        assert_eq!(self.heap.resident(), self.heap.usage().resident);
        let has_apart = !self.heap.os().state().padding.is_empty();
        self.note("a block mapped apart", has_apart);

        // One touch would make all of a huge frame resident, with its cold pages uncounted.
        let state = self.heap.os().state();
        if state.counts.injected + state.counts.crowded == 0 {
            for Extent { addr, len } in cold {
                for edge in
                    [addr, addr + len].into_iter().filter(|edge| edge % HUGE_PAGE_BYTES != 0)
                {
                    assert!(
                        !state.ledger.is_huge(edge),
                        "the huge frame at {edge:#x} is partly cold"
                    );
                }
            }
        }
    }

    fn finish(mut self) -> Vec<&'static str> {
        let counts = self.counts();
        self.note("a split mapping", counts.splits > 0);
        self.note("a lost range", counts.losses > 0);
        self.note("a mended mapping", counts.remaps > 0);
        self.note("too few mappings", counts.crowded > 0);
        self.note("untouched pages found", counts.absent > 0);
        self.note("a debt paid", counts.proofs > 0);
        self.note("a theft from bins", counts.fences > 0);

        let last = self.threads[1].1;
        self.blocks.drain(..).for_each(|block| last.free(block));
        (1..THREADS).for_each(|thread| self.end_thread(thread));
        for orphan in self.orphans.drain(..) {
            // SAFETY: the cache is the heap's, and its thread died between two calls.
            unsafe { self.heap.release_cache(Local::new(&*orphan)) };
        }
        self.heap.os().state().machine = Machine::default();
        self.heap.trim(None);
        self.check();
        let usage = self.heap.usage();
        assert!(usage.live == 0 && usage.resident == 0, "{usage:?} after everything was freed");
        self.seen
    }
}
