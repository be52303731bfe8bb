//! Ways of using the heap, in which every thread does the same amount of work.

use std::sync::{Barrier, Mutex};
use std::{mem, thread};

use fastrand::Rng;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

type Block = Vec<u8>;

/// What a pattern does on one thread.
pub type Pattern = fn(&mut Worker<'_>);

pub const ALL: [(&str, Pattern); 6] = [
    ("bursts", bursts),
    ("lifetimes", lifetimes),
    ("neighbours", neighbours),
    ("calls", calls),
    ("layers", layers),
    ("varying", varying),
];

pub struct Worker<'a> {
    rng: Rng,
    allocations: u64,
    inbox: &'a Mutex<Vec<Block>>,
    outbox: &'a Mutex<Vec<Block>>,
    round: &'a Barrier,
}

impl Worker<'_> {
    /// A number in `low..high`, both powers of two, with every octave equally likely.
    fn size(&mut self, low: usize, high: usize) -> usize {
        let octave = 1 << self.rng.u32(low.ilog2()..high.ilog2());
        self.rng.usize(octave..2 * octave)
    }

    fn untouched(&mut self, size: usize) -> Block {
        self.allocations += 1;
        std::hint::black_box(Vec::with_capacity(size))
    }

    fn written(&mut self, size: usize) -> Block {
        let mut block = self.untouched(size);
        block.spare_capacity_mut().iter_mut().step_by(4 * KIB).for_each(|byte| _ = byte.write(1));
        std::hint::black_box(block)
    }

    fn object(&mut self) -> Block {
        let size = self.size(8, KIB);
        self.written(size)
    }

    /// Keeps `live` blocks, and replaces one at random `times` times.
    fn replace(&mut self, live: usize, times: usize, new: impl Fn(&mut Self) -> Block) {
        let mut blocks = vec![Block::new(); live];
        for _ in 0..times {
            blocks[self.rng.usize(..live)] = new(self);
        }
    }
}

/// Allocates up to 16 Ki small blocks and frees them all.
fn bursts(worker: &mut Worker<'_>) {
    for _ in 0..100 {
        let count = worker.size(16, 16 * KIB);
        drop((0..count).map(|_| worker.object()).collect::<Vec<_>>());
    }
}

/// Replaces small blocks at random.
fn lifetimes(worker: &mut Worker<'_>) {
    worker.replace(4096, 200_000, Worker::object);
}

/// Every small block is freed by the next thread in a ring.
fn neighbours(worker: &mut Worker<'_>) {
    for _ in 0..50 {
        let batch = (0..2000).map(|_| worker.object()).collect();
        *worker.outbox.lock().unwrap() = batch;
        worker.round.wait();
        let batch = mem::take(&mut *worker.inbox.lock().unwrap());
        worker.round.wait();
        drop(batch);
    }
}

/// Replaces blocks of 16 KiB to 1 MiB, and never touches them.
fn calls(worker: &mut Worker<'_>) {
    worker.replace(32, 10_000, |worker| {
        let size = worker.size(16 * KIB, MIB);
        worker.untouched(size)
    });
}

/// Steps through a model: the same written tensors of 16 KiB to 2 MiB each time.
fn layers(worker: &mut Worker<'_>) {
    let sizes: Vec<_> = (0..16).map(|_| worker.size(16 * KIB, 2 * MIB)).collect();
    for _ in 0..200 {
        drop(sizes.iter().map(|&size| worker.written(size)).collect::<Vec<_>>());
    }
}

/// Replaces written tensors of 16 KiB to 8 MiB.
fn varying(worker: &mut Worker<'_>) {
    worker.replace(8, 1000, |worker| {
        let size = worker.size(16 * KIB, 8 * MIB);
        worker.written(size)
    });
}

/// Runs `pattern` on `threads` threads. Says how many calls to the heap they made.
pub fn run(pattern: Pattern, threads: usize) -> u64 {
    let boxes: Vec<_> = (0..threads).map(|_| Mutex::default()).collect();
    let round = &Barrier::new(threads);
    let work = |nth: usize| {
        let (inbox, outbox) = (&boxes[nth], &boxes[(nth + 1) % threads]);
        let mut worker =
            Worker { rng: Rng::with_seed(nth as u64), allocations: 0, inbox, outbox, round };
        round.wait();
        pattern(&mut worker);
        2 * worker.allocations
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|nth| scope.spawn(move || work(nth))).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    })
}
