//! The host's time to allocate and free on a CUDA pool, averaged over each trace that is named.
//!
//!     cargo run --release -p cuda-host-time -- TRACE...
//!
//! Each thread replays the whole trace on streams of its own, in one shared pool, after a pass that
//! warms it. The time is the median of seven samples, as a thread sees it: perfect scaling keeps it
//! level. No work is queued. The driver is the simulator, whose calls do not cost what a card's do,
//! so their number is given too.

use std::alloc::Layout;
use std::collections::HashMap;
use std::error::Error;
use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Barrier;
use std::time::Instant;
use std::{env, thread};

use cuda_sim::{Config, Schedule, Sim};
use tensalloc::cuda::{Pool, PoolStream};
use tensalloc::profile::Action;
use tensalloc::profile::trace::Reader;
use tensalloc::storage::{ALIGN, Allocator, Block};

const SAMPLES: usize = 7;

/// A sample repeats a short trace until it has about this many allocations.
const SAMPLE_PAIRS: usize = 50_000;

/// An allocation, or with no `bytes` a free.
struct Call {
    bytes: usize,
    slot: u32,
    stream: u32,
}

/// It frees all that it allocates, so that it can be repeated.
struct Trace {
    calls: Vec<Call>,
    slots: usize,
    streams: usize,
}

impl Trace {
    fn read(path: &Path) -> Result<Self, Box<dyn Error>> {
        let (mut calls, mut streams, mut live) = (Vec::new(), HashMap::new(), Vec::new());
        for event in Reader::new(BufReader::new(File::open(path)?)) {
            let (block, is_new) = match event?.action {
                Action::Alloc(block) if block.bytes > 0 => (block, true),
                Action::Free(block) if block.bytes > 0 => (block, false),
                _ => continue,
            };
            let next = streams.len() as u32;
            let (slot, stream) = (block.slot as u32, *streams.entry(block.stream).or_insert(next));
            live.resize_with(live.len().max(block.slot + 1), || None);
            live[block.slot] = is_new.then_some(Call { bytes: 0, slot, stream });
            calls.push(Call {
                bytes: if is_new { block.bytes.try_into()? } else { 0 },
                slot,
                stream,
            });
        }
        if calls.is_empty() {
            return Err("the trace has no allocations".into());
        }
        let slots = live.len();
        calls.extend(live.into_iter().flatten());
        Ok(Self { calls, slots, streams: streams.len() })
    }

    fn pass(&self, pool: &Pool, streams: &[PoolStream], blocks: &mut [Option<Block>]) {
        for call in &self.calls {
            let (block, stream) = (&mut blocks[call.slot as usize], &streams[call.stream as usize]);
            if let Some(block) = block.take() {
                // SAFETY: the pool made it on this stream.
                unsafe { pool.deallocate(block, stream) };
            } else {
                let layout = Layout::from_size_align(call.bytes, ALIGN).expect("a valid size");
                *block = Some(pool.allocate(layout, stream).expect("the trace should fit"));
            }
        }
    }

    /// Nanoseconds, and driver calls of any sort, for each allocation and its free.
    fn measure(&self, threads: usize) -> Result<(f64, f64), Box<dyn Error>> {
        let sim =
            Sim::new(Config { capacity: 1 << 40, schedule: Schedule::Eager, ..Config::default() });
        let (pool, gate) = (Pool::new(0)?, Barrier::new(threads));
        let passes = (SAMPLE_PAIRS / (self.calls.len() / 2)).max(1);
        let pairs = (passes * self.calls.len() / 2) as f64;
        let run = || {
            let streams: Vec<_> =
                (0..self.streams).map(|_| pool.stream().expect("a stream")).collect();
            let mut blocks: Vec<_> = (0..self.slots).map(|_| None).collect();
            self.pass(&pool, &streams, &mut blocks);
            gate.wait();
            let calls = sim.stats().calls;
            let mut times = [(); SAMPLES].map(|()| {
                gate.wait();
                let started = Instant::now();
                (0..passes).for_each(|_| self.pass(&pool, &streams, &mut blocks));
                gate.wait();
                started.elapsed()
            });
            let calls = (sim.stats().calls - calls) as f64 / (SAMPLES * threads) as f64;
            gate.wait();
            times.sort();
            (times[SAMPLES / 2].as_nanos() as f64 / pairs, calls / pairs)
        };
        thread::scope(|scope| {
            let mut runs: Vec<_> = (0..threads).map(|_| scope.spawn(run)).collect();
            runs.swap_remove(0).join().map_err(|_| "the replay failed".into())
        })
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let paths: Vec<PathBuf> = env::args_os().skip(1).map(PathBuf::from).collect();
    if paths.is_empty() {
        return Err("name one trace or more".into());
    }
    println!("| Trace | 1 thread, ns | driver calls | 2 threads, ns | driver calls |");
    println!("|---|---|---|---|---|");
    for path in paths {
        let trace = Trace::read(&path).map_err(|error| format!("{}: {error}", path.display()))?;
        let (one, two) = (trace.measure(1)?, trace.measure(2)?);
        let name = path.file_stem().unwrap_or_default().display();
        println!("| {name} | {:.0} | {:.3} | {:.0} | {:.3} |", one.0, one.1, two.0, two.1);
    }
    Ok(())
}
