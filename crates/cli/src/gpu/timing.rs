//! The pool's times beside those of the driver's own.

use std::alloc::Layout;
use std::collections::VecDeque;
use std::fmt::Write;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use cudarc::driver::sys;
use fastrand::Rng;
use tensalloc::cuda::{Pool, PoolStream};
use tensalloc::internal::cuda::{Address, Context, DriverPool};
use tensalloc::storage::{ALIGN, Allocator, Block};

use super::kernels::{Kernels, cudarc};

const STREAMS: usize = 4;
const MIB: usize = 1 << 20;

/// Each figure is the best of this many runs, the first of which warms the pool.
const RUNS: usize = 3;

/// Where blocks come from. The streams are tensalloc's either way, which the driver cannot tell.
///
/// The driver's pool is called directly, so that it is not charged for `DriverPool`'s checks. The
/// caller makes the context current.
struct Source {
    context: Context,
    pool: Pool,
    drivers: Option<DriverPool>,
    streams: Vec<PoolStream>,
}

impl Source {
    fn new(context: Context, drivers: Option<DriverPool>, waits: bool) -> Result<Self> {
        let pool = Pool::new(context.ordinal())?;
        pool.set_stream_waits(waits);
        let streams = (0..STREAMS).map(|_| pool.stream()).collect::<Result<_, _>>()?;
        Ok(Self { context, pool, drivers, streams })
    }

    fn allocate(&self, size: usize, stream: &PoolStream) -> Result<Block> {
        let layout = Layout::from_size_align(size, ALIGN)?;
        let Some(drivers) = &self.drivers else {
            return Ok(self.pool.allocate(layout, stream)?);
        };
        let (mut start, pool, stream) = (0, drivers.handle().cast(), stream.handle().cast());
        // SAFETY: both handles are alive, and `start` is writable.
        unsafe { sys::cuMemAllocFromPoolAsync(&mut start, size, pool, stream) }.result()?;
        let start = Address(start).as_ptr();
        Ok(Block::new(start.ok_or_else(|| anyhow!("the driver's pool gave null"))?, layout))
    }

    /// # Safety
    ///
    /// `allocate` made `block` on `stream`, and no other stream has used it.
    unsafe fn free(&self, block: Block, stream: &PoolStream) -> Result<()> {
        // SAFETY: the caller's contract.
        unsafe {
            match &self.drivers {
                Some(_) => {
                    sys::cuMemFreeAsync(Address::of(block.start()).0, stream.handle().cast())
                        .result()?
                }
                None => self.pool.deallocate(block, stream),
            }
        }
        Ok(())
    }

    /// Nanoseconds to allocate and free 1 MiB, as each of `threads` sees it.
    fn pair(&self, threads: usize, pairs: usize) -> Result<f64> {
        // A run can be shorter than a thread's start, and the threads would then never meet.
        let together = Barrier::new(threads);
        let run = |stream: &PoolStream| {
            let entered = self.context.enter();
            together.wait();
            let _entered = entered?;
            let started = Instant::now();
            for _ in 0..pairs {
                // SAFETY: the block is new.
                unsafe { self.free(self.allocate(MIB, stream)?, stream) }?;
            }
            Ok(started.elapsed())
        };
        let slowest = best(|| {
            thread::scope(|scope| {
                let streams = self.streams[..threads].iter();
                let runs: Vec<_> = streams.map(|stream| scope.spawn(move || run(stream))).collect();
                runs.into_iter().try_fold(Duration::ZERO, |slowest, run| {
                    let time: Result<_> = run.join().map_err(|_| anyhow!("a thread panicked"))?;
                    Ok(slowest.max(time?))
                })
            })
        })?;
        Ok(slowest.as_nanos() as f64 / pairs as f64)
    }

    /// A chain of layers of one size, which write a block and keep the two before it.
    fn request(&self, kernels: &Kernels, size: usize, stream: &PoolStream) -> Result<()> {
        let mut live = VecDeque::new();
        // SAFETY: each block is written and freed on its own stream.
        unsafe {
            for _ in 0..8 {
                let block = self.allocate(size, stream)?;
                kernels.fill_at(cudarc(stream)?, Address::of(block.start()).0, size)?;
                // One thread, so that other streams can run beside it unless they wait.
                kernels.spin(cudarc(stream)?, Duration::from_micros(100))?;
                live.push_back(block);
                live.drain(..live.len().saturating_sub(2))
                    .try_for_each(|block| self.free(block, stream))?;
            }
            live.into_iter().try_for_each(|block| self.free(block, stream))
        }
    }

    /// How long the streams take to serve `requests` in turn.
    fn serve(&self, kernels: &Kernels, requests: usize) -> Result<Duration> {
        let _entered = self.context.enter()?;
        best(|| {
            let (mut random, started) = (Rng::with_seed(1), Instant::now());
            for stream in self.streams.iter().cycle().take(requests) {
                self.request(kernels, random.usize(1..=64) * MIB, stream)?;
            }
            self.streams.iter().try_for_each(PoolStream::synchronize)?;
            Ok(started.elapsed())
        })
    }

    fn row(&self, name: &str, kernels: &Kernels, rounds: usize) -> Result<String> {
        let served = self.serve(kernels, 8 * rounds)?.as_secs_f64() * 1e3;
        let stats = self.pool.stats();
        let (reserved, waits) = match &self.drivers {
            Some(drivers) => (drivers.reserved()?, "-".into()),
            None => (stats.peak, stats.stream_waits.to_string()),
        };
        let (one, all) = (self.pair(1, 500 * rounds)?, self.pair(STREAMS, 500 * rounds)?);
        self.streams.iter().try_for_each(PoolStream::synchronize)?;
        let reserved = reserved / MIB;
        Ok(format!("{name:<28}{one:>9.0}{all:>11.0}{served:>12.1}{reserved:>8}{waits:>8}"))
    }
}

fn best(mut run: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    (0..RUNS).try_fold(Duration::MAX, |best, _| Ok(best.min(run()?)))
}

pub fn table(kernels: &Kernels, rounds: usize) -> Result<String> {
    let context = kernels.context;
    let mut table = format!(
        "{:<28}{:>20}{:>28}\n{:<28}{:>9}{:>11}{:>12}{:>8}{:>8}",
        "",
        "allocate + free, ns",
        "kernels on 4 streams",
        "",
        "1 thread",
        "4 threads",
        "ms",
        "MiB",
        "waits"
    );
    for (name, waits) in [("tensalloc", true), ("tensalloc, waits forbidden", false)] {
        write!(table, "\n{}", Source::new(context, None, waits)?.row(name, kernels, rounds)?)?;
    }
    if context.has_pools()? {
        let source = Source::new(context, Some(DriverPool::new(context)?), true)?;
        write!(table, "\n{}", source.row("the driver's pool", kernels, rounds)?)?;
    }
    Ok(table)
}
