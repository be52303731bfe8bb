//! Runs a program on a private heap, and watches what the fake kernel has resident.

use std::alloc::Layout;
use std::time::Duration;

use fastrand::Rng;
use tensalloc::internal::heap::{Backing, Clocks, Extent, Heap, Local, PAGE, SMALL_MAX};

use super::program::{Kind, Lifetime, Phase, Program, Touch};
use crate::model::fake::{FakeOs, HUGE_PAGE_BYTES, MIB};

/// The blocks that are allocated between one that grows and its growth.
const GROWS_AFTER: usize = 4;

/// The moment at which a run came closest to the bound, or went furthest past it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Worst {
    /// The resident bytes that the program had not written, over what the bound allows.
    pub ratio: f64,
    pub unwritten: usize,
    pub phase: usize,
}

struct Block {
    extent: Extent,
    kind: Kind,
}

impl Block {
    fn layout(&self) -> Layout {
        Layout::from_size_align(self.extent.len, 16).unwrap()
    }
}

pub struct Process<'a> {
    heap: &'a Heap<FakeOs>,
    threads: Vec<Local<'a>>,
    /// The thread whose turn it is.
    thread: usize,
    phase: usize,
    now: Duration,
    rng: Rng,
    /// The most that has been written and resident at one time.
    written: usize,
    worst: Worst,
    pace: usize,
    /// The bytes that it will write before the reclaimer's next look.
    until_look: usize,
}

impl<'a> Process<'a> {
    pub fn run(program: &Program, heap: &'a Heap<FakeOs>) -> Worst {
        let mut process = Self {
            heap,
            threads: Vec::new(),
            thread: 0,
            phase: 0,
            now: Duration::ZERO,
            rng: Rng::with_seed(program.seed),
            written: 0,
            worst: Worst::default(),
            pace: program.pace,
            until_look: program.pace,
        };
        let live: Vec<_> = program.phases.iter().flat_map(|it| process.run_phase(it)).collect();
        // SAFETY: the program's threads all run on this one.
        unsafe { heap.check(live.iter().map(|block| (block.extent.addr, block.layout()))) };
        process.worst
    }

    /// Returns the blocks that outlive the phase.
    fn run_phase(&mut self, phase: &Phase) -> Vec<Block> {
        while self.threads.len() < phase.threads {
            self.threads.push(self.heap.acquire_cache().unwrap());
        }
        let mut blocks = Vec::new();
        for round in 0..phase.rounds {
            self.thread = round % phase.threads;
            for &kind in &phase.kinds {
                if matches!(phase.lifetime, Lifetime::Churn(most) if blocks.len() >= most) {
                    let old = blocks.remove(self.rng.usize(..blocks.len()));
                    self.free(old);
                }
                let block = self.alloc(kind);
                if !phase.writes_late {
                    self.use_block(block.extent, kind);
                }
                blocks.push(block);
                let older = blocks.len().saturating_sub(GROWS_AFTER + 1);
                if blocks[older].kind.grows {
                    self.grow(&mut blocks[older]);
                }
            }
        }
        for block in blocks.iter().rev().filter(|_| phase.writes_late) {
            self.use_block(block.extent, block.kind);
        }
        let mut kept = Vec::new();
        for (index, block) in blocks.into_iter().enumerate() {
            self.thread = index % phase.threads;
            match phase.lifetime {
                Lifetime::Program => kept.push(block),
                Lifetime::Survivors(one_in) if index % one_in == 0 => kept.push(block),
                _ => self.free(block),
            }
        }
        for _ in 0..phase.seconds {
            self.now += Duration::from_secs(1);
            self.heap.tick(Clocks { now: self.now, cpu: self.now }, true);
        }
        let stranded = self.heap.os().state().residency.stranded();
        self.measure(stranded);
        self.phase += 1;
        kept
    }

    fn alloc(&mut self, kind: Kind) -> Block {
        let len = kind.size + if kind.varies { self.rng.usize(..kind.size) } else { 0 };
        let mut block = Block { extent: Extent { addr: 0, len }, kind };
        let local = Some(self.threads[self.thread]);
        block.extent.addr = self.heap.alloc(local, block.layout(), kind.zeroed).expect("refused");
        // The heap clears a small block whole, so such a block counts as written.
        if len <= SMALL_MAX && kind.zeroed {
            self.heap.os().state().fill(block.extent);
        }
        block
    }

    fn grow(&mut self, block: &mut Block) {
        let (Extent { addr, len }, local) = (block.extent, Some(self.threads[self.thread]));
        // SAFETY: the block is live, and gets the new address.
        let addr = unsafe { self.heap.realloc(local, addr, block.layout(), 2 * len) };
        block.extent = Extent { addr: addr.expect("refused"), len: 2 * len };
        block.kind.grows = false;
        if len <= SMALL_MAX {
            self.heap.os().state().fill(Extent { len, ..block.extent });
        }
        self.use_block(Extent { addr: block.extent.addr + len, len }, block.kind);
    }

    fn free(&mut self, block: Block) {
        let local = Some(self.threads[self.thread]);
        // SAFETY: the block is live, and is consumed.
        unsafe { self.heap.free(local, block.extent.addr, block.layout()) };
    }

    fn use_block(&mut self, extent: Extent, kind: Kind) {
        let (Extent { addr, len }, os) = (extent, self.heap.os());
        let frames = addr.next_multiple_of(HUGE_PAGE_BYTES);
        if kind.is_advised {
            let len = (addr + len - frames) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
            os.state().ledger.advise(Extent { addr: frames, len }, Backing::Huge);
        }
        let mut rng = self.rng.fork();
        let mut fill = |from, len| self.write(Extent { addr: addr + from, len }, kind.touch);
        match kind.touch {
            // The heap copies a small block whole when it grows.
            _ if len <= SMALL_MAX && kind.zeroed => fill(0, len),
            Touch::Nothing => {}
            Touch::All | Touch::Zeros => fill(0, len),
            Touch::Head(one_in) => fill(0, len / one_in),
            Touch::Tail(one_in) => fill(len - len / one_in, len / one_in),
            Touch::Rows(one_in) => (0..16).for_each(|row| fill(len / 16 * row, len / 16 / one_in)),
            Touch::Scattered(one_in) => {
                (0..(len / PAGE).div_ceil(one_in)).for_each(|_| fill(rng.usize(..len), 1));
            }
        }
        if kind.is_read {
            os.state().residency.read(extent);
        }
        self.measure(0);
    }

    fn write(&mut self, Extent { mut addr, mut len }: Extent, touch: Touch) {
        while len > 0 {
            let part = len.min(self.until_look);
            match (Extent { addr, len: part }, touch) {
                (part, Touch::Zeros) => self.heap.os().state().fill_with_zeros(part),
                (part, _) => self.heap.os().state().fill(part),
            }
            (addr, len) = (addr + part, len - part);
            self.until_look = self.until_look.saturating_sub(part.max(PAGE));
            if self.until_look == 0 {
                self.heap.follow_writes();
                self.until_look = self.pace;
            }
        }
    }

    /// Compares with the bound what is resident, plus the `stranded` bytes that the kernel does not count.
    fn measure(&mut self, stranded: usize) {
        let residency = &self.heap.os().state().residency;
        self.written = self.written.max(residency.written());
        let unwritten = residency.resident() + stranded - residency.written();
        let ratio = unwritten as f64 / (64 * MIB + self.written * 15 / 100) as f64;
        if ratio > self.worst.ratio {
            self.worst = Worst { ratio, unwritten, phase: self.phase };
        }
    }
}
