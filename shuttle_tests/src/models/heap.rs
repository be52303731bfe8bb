//! Threads on one heap, on the fake kernel. Its ledger finds blocks that overlap and pages that are purged
//! or moved while in use, and [`Caller`] finds a block that has lost its contents.

use std::alloc::Layout;
use std::cell::Cell;
use std::time::Duration;

use fastrand::Rng;
use tensalloc::internal::heap::{Clocks, Heap, HugePages, PAGE, SMALL_MAX};

use super::Shelf;
use crate::heap_model::caller::{self, Block, Caller};
use crate::heap_model::fake::{FakeOs, HUGE_PAGE_BYTES, Machine, PROGRAM_BYTES, name_thread};
use crate::runner::{explore, race, saw};

/// Groups of threads that use the heap one after another. It is checked after each.
const WAVES: usize = 2;

/// What the threads of a model do.
#[derive(Clone, Copy)]
struct Program {
    /// Each thread's turns, in which it allocates, frees or resizes up to `burst` blocks.
    turns: usize,
    burst: usize,
    /// The largest sizes, of which a schedule draws a few sizes for all threads to share.
    sizes: &'static [usize],
    /// After one turn in this many, a thread gives memory back or changes its cache.
    chores_one_in: u32,
    /// Whether system calls fail, and a limit comes and goes.
    has_faults: bool,
}

struct World<'a> {
    heap: &'a Heap<FakeOs>,
    program: Program,
    layouts: [Layout; 4],
    blocks: Shelf<Block>,
    now: Cell<Duration>,
    /// Whether a thread is playing the reclaimer, of which a heap has one.
    is_reclaiming: Cell<bool>,
}

impl<'a> World<'a> {
    fn work(&self, name: u64, rng: &mut Rng) {
        let mut caller = Caller::cached(self.heap);
        for _ in 0..self.program.turns {
            self.turn(caller, rng);
            if rng.u32(..self.program.chores_one_in) == 0 {
                self.chore(&mut caller, rng);
            }
        }
        if rng.u8(..4) != 0 {
            // SAFETY: it is not used again.
            unsafe { caller.exit() };
        }
        // If it still has its cache, a thread of this wave or the next may adopt that.
        self.heap.os().state().dead_threads.insert(name);
    }

    fn turn(&self, caller: Caller<'a>, rng: &mut Rng) {
        let (layout, count) = (self.layouts[rng.usize(..4)], rng.usize(1..=self.program.burst));
        let most = (PROGRAM_BYTES / self.program.sizes[self.program.sizes.len() - 1]).min(200);
        let is_full = rng.usize(..most) < self.blocks.len();
        match rng.u8(..8) {
            0 => {
                if let Some(mut block) = self.blocks.take(rng) {
                    let size = [layout.size(), block.layout.size() * 9 / 8][rng.usize(..2)];
                    self.expect_granted(caller.realloc(&mut block, size));
                    self.blocks.put(block);
                }
            }
            // A thread's own blocks, which fill its bins and its large cache.
            1..4 => {
                let own =
                    Vec::from_iter((0..count).filter_map(|_| self.alloc(caller, layout, rng)));
                own.into_iter().for_each(|block| caller.free(block));
            }
            _ if is_full => {
                (0..count)
                    .map_while(|_| self.blocks.take(rng))
                    .for_each(|block| caller.free(block));
            }
            _ => {
                let new = (0..count).filter_map(|_| self.alloc(caller, layout, rng));
                new.for_each(|block| self.blocks.put(block));
            }
        }
    }

    fn alloc(&self, caller: Caller<'a>, layout: Layout, rng: &mut Rng) -> Option<Block> {
        let block = caller.alloc(layout, rng.u8(..4) == 0);
        self.expect_granted(block.is_some());
        block
    }

    fn expect_granted(&self, is_granted: bool) {
        let is_excused = || self.program.has_faults || self.heap.os().counts().denied > 0;
        assert!(is_granted || is_excused(), "a request was refused for no reason");
    }

    fn chore(&self, caller: &mut Caller<'a>, rng: &mut Rng) {
        match rng.u8(..8) {
            0 | 1 => _ = self.heap.trim(caller.local),
            2 => self.heap.decay(),
            3 if !self.is_reclaiming.replace(true) => {
                self.now.set(self.now.get() + Duration::from_secs(rng.u64(..8)));
                self.heap.tick(Clocks { now: self.now.get(), cpu: Duration::ZERO }, true);
                self.heap.follow_writes();
                self.is_reclaiming.set(false);
            }
            4 if self.program.has_faults => {
                self.heap.set_limit(caller.local, rng.bool().then(|| rng.usize(..PROGRAM_BYTES)));
            }
            _ => {
                // SAFETY: it is replaced at once.
                unsafe { caller.exit() };
                *caller = Caller::cached(self.heap);
            }
        }
    }

    /// Frees everything, after which the heap must give everything back.
    fn finish(self) {
        let Self { heap, blocks, .. } = self;
        heap.os().state().machine.failures = 0;
        blocks.0.take().into_iter().for_each(|block| Caller::uncached(heap).free(block));
        // Only a cache's next owner can reach the tops of its bins. A new thread looks at two caches
        // for a dead owner, so it takes a few tries to find them all.
        let heirs = Vec::from_iter((0..32).map(|_| Caller::cached(heap)));
        // SAFETY: they are not used again.
        heirs.into_iter().for_each(|heir| unsafe { heir.exit() });
        heap.trim(None);
        // SAFETY: the threads have ended.
        unsafe { caller::check(heap, &[]) };
        let usage = heap.usage();
        assert!(usage.live == 0 && usage.resident == 0, "{usage:?} after everything was freed");
    }
}

/// Runs one schedule, and returns the heap for its kernel's counts.
fn run(program: Program, rng: &mut Rng) -> Box<Heap<FakeOs>> {
    let machine = Machine {
        failures: if program.has_faults { [2, 8, 32][rng.usize(..3)] } else { 0 },
        written: [8, 8, 4, 0][rng.usize(..4)],
        ..Machine::default()
    };
    let page_size = if rng.u8(..8) == 0 { 4 * PAGE } else { PAGE };
    let heap = Box::new(Heap::new(FakeOs::new(rng.u64(..), page_size, machine)));
    heap.set_huge_pages(
        [HugePages::Never, HugePages::Always, HugePages::Auto][rng.usize(..5).min(2)],
    );
    let layouts = [(); 4].map(|()| {
        let most = program.sizes[rng.usize(..program.sizes.len())];
        Layout::from_size_align(rng.usize(most / 2..=most), 1 << rng.u8(..8)).unwrap()
    });
    let (now, is_reclaiming) = Default::default();
    let world = World { heap: &heap, program, layouts, blocks: Shelf::new([]), now, is_reclaiming };
    for _ in 0..WAVES {
        race(rng, |name, rng| world.work(name, rng));
        // SAFETY: the threads have ended.
        unsafe { caller::check(&heap, &world.blocks.0.borrow()) };
    }
    // The thread that finishes must not pass for one that has died.
    name_thread(u32::MAX.into());
    world.finish();
    heap
}

const SMALL: Program = Program {
    turns: 12,
    burst: 12,
    sizes: &[64, 512, SMALL_MAX / 2, SMALL_MAX],
    chores_one_in: 32,
    has_faults: false,
};

const LARGE: Program = Program {
    turns: 8,
    burst: 2,
    sizes: &[4 * SMALL_MAX, HUGE_PAGE_BYTES, 3 * HUGE_PAGE_BYTES],
    chores_one_in: 16,
    has_faults: false,
};

#[test]
fn small_blocks_pass_between_threads() {
    explore(256, |rng| _ = run(SMALL, rng));
}

#[test]
fn threads_trim_steal_and_exit_while_others_allocate() {
    explore(256, |rng| {
        let program = Program { turns: 8, sizes: &[SMALL_MAX], chores_one_in: 4, ..SMALL };
        let counts = run(program, rng).os().counts();
        saw("fences of thieves", counts.fences);
    });
}

#[test]
fn large_blocks_grow_move_and_are_purged() {
    explore(256, |rng| {
        let counts = run(LARGE, rng).os().counts();
        saw("moves", counts.moves);
        saw("huge pages", counts.huge);
        saw("mended mappings", counts.remaps);
    });
}

#[test]
fn blocks_of_all_sizes_under_a_limit_while_system_calls_fail() {
    explore(256, |rng| {
        let sizes = &[512, SMALL_MAX, 4 * SMALL_MAX, 2 * HUGE_PAGE_BYTES];
        let program = Program { burst: 4, sizes, chores_one_in: 8, has_faults: true, ..LARGE };
        let counts = run(program, rng).os().counts();
        saw("failed calls", counts.injected);
        saw("lost ranges", counts.losses);
    });
}
