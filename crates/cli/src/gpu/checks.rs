//! Each check writes blocks with a kernel, holds their stream up, and reads them with another. A
//! block that is reused too early has been overwritten by then.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use tensalloc::cuda::{Buffer, Contents, PinnedBuffer, PinnedPool, Pool, PoolStream};
use tensalloc::internal::cuda::{Context, device_count};
use tensalloc::storage::Error;

use super::kernels::{Kernels, cudarc};
use super::pointers;

/// Given a number of rounds, says what it saw.
type Check = fn(&Kernels, usize) -> Result<String>;

pub const ALL: [(&str, Check); 12] = [
    ("kernels", kernels_notice),
    ("streams", |kernels, rounds| streams(kernels, rounds, true)),
    ("streams, waits forbidden", |kernels, rounds| streams(kernels, rounds, false)),
    ("stitching idle memory", stitching),
    ("graph", graph),
    ("pinned copies", pinned),
    ("limit and trim", limit),
    ("pause and resume", pausing),
    ("blocks by pointer", pointers::unseen_reader),
    ("trim during a capture", pointers::trim_in_capture),
    ("sharing", pointers::export),
    ("peer access", peers),
];

const MIB: usize = 1 << 20;

/// Far longer than the host takes to free a block, allocate it again and launch a kernel.
const DELAY: Duration = Duration::from_micros(300);

/// A stream, and the count of the wrong words that it has read.
struct Lane<'a> {
    kernels: &'a Kernels,
    stream: PoolStream,
    wrong: Buffer<u32>,
}

impl<'a> Lane<'a> {
    fn new(kernels: &'a Kernels, pool: &Pool) -> Result<Self> {
        let stream = pool.stream()?;
        Ok(Self { kernels, wrong: Buffer::zeroed(&stream, 1)?, stream })
    }

    fn filled(&self, bytes: usize, value: u32) -> Result<Buffer<u32>> {
        // SAFETY: the kernel writes every byte before anything reads one.
        let mut buffer = Buffer::new(unsafe { self.stream.builder().uninit(bytes) }?)?;
        self.kernels.fill(&self.stream, &mut buffer, value)?;
        Ok(buffer)
    }

    fn expect_later(&mut self, buffer: &Buffer<u32>, value: u32) -> Result<()> {
        self.kernels.spin(cudarc(&self.stream)?, DELAY)?;
        self.kernels.check(&self.stream, buffer, value, &mut self.wrong)
    }

    fn wrong(&self) -> Result<u32> {
        Ok(cudarc(&self.stream)?.clone_dtoh(&self.wrong)?[0])
    }

    fn finish(&self) -> Result<()> {
        let wrong = self.wrong()?;
        ensure!(wrong == 0, "{wrong} words were not what had been written");
        Ok(())
    }
}

/// The other checks are worth nothing unless a wrong word is counted.
fn kernels_notice(kernels: &Kernels, _: usize) -> Result<String> {
    let mut lane = Lane::new(kernels, &Pool::new(0)?)?;
    let buffer = lane.filled(4000, 1)?;
    lane.expect_later(&buffer, 1)?;
    lane.finish()?;
    lane.expect_later(&buffer, 2)?;
    let wrong = lane.wrong()?;
    ensure!(wrong == 1000, "{wrong} of 1000 wrong words were counted");
    Ok("they write, and count wrong words".into())
}

fn streams(kernels: &Kernels, rounds: usize, waits: bool) -> Result<String> {
    const LIVE: usize = 12;
    let pool = Pool::new(0)?;
    pool.set_stream_waits(waits);
    pool.set_limit(Some(super::MEMORY_NEEDED / 2));
    let mut lanes = (0..4).map(|_| Lane::new(kernels, &pool)).collect::<Result<Vec<_>>>()?;
    let (mut random, mut live, blocks) = (Rng::with_seed(1), Vec::new(), 200 * rounds as u32);
    for value in 0..blocks {
        let owner = random.usize(..lanes.len());
        let most = 1 << random.u32(8..=23);
        live.push((lanes[owner].filled(4 * random.usize(1..most), value)?, value, owner));
        if live.len() > LIVE {
            let (buffer, value, owner) = live.swap_remove(random.usize(..LIVE));
            let reader = if random.bool() { owner } else { random.usize(..lanes.len()) };
            lanes[reader].expect_later(&buffer, value)?;
        }
    }
    lanes.iter().try_for_each(Lane::finish)?;
    let made = pool.stats().stream_waits;
    ensure!(waits || made == 0, "the pool made {made} waits");
    Ok(format!("{blocks} blocks on {} streams, {made} waits", lanes.len()))
}

/// Frees every other block while it is still to be read, and asks for more than any gap holds. The same
/// memory is then written at its own addresses, and at the stitch's again, with no wait between.
fn stitching(kernels: &Kernels, _: usize) -> Result<String> {
    let pool = Pool::new(0)?;
    let mut lane = Lane::new(kernels, &pool)?;
    let all = (0..6).map(|value| Ok((lane.filled(128 * MIB, value)?, value)));
    let mut kept = Vec::new();
    for (buffer, value) in all.collect::<Result<Vec<_>>>()? {
        lane.expect_later(&buffer, value)?;
        if value % 2 == 1 {
            kept.push((buffer, value));
        }
    }
    for (bytes, value) in [(256 * MIB, 6), (128 * MIB, 7)] {
        let buffer = lane.filled(bytes, value)?;
        lane.expect_later(&buffer, value)?;
    }
    kept.push((lane.filled(256 * MIB, 8)?, 8));
    kept.iter().try_for_each(|(buffer, value)| lane.expect_later(buffer, *value))?;
    lane.finish()?;
    Ok(format!("{} handles at two addresses", pool.stats().moves))
}

/// The graph's block is freed in the capture, and must not be among those made between launches.
fn graph(kernels: &Kernels, rounds: usize) -> Result<String> {
    let pool = Pool::new(0)?;
    let (mut lane, mut other) = (Lane::new(kernels, &pool)?, Lane::new(kernels, &pool)?);
    let stream = lane.stream.clone();
    stream.synchronize()?;
    let (graph, recorded) = stream
        .capture(|| Ok(lane.filled(8 * MIB, 0).and_then(|buffer| lane.expect_later(&buffer, 0))))?;
    recorded?;
    let launches = 5 * rounds as u32;
    for value in 1..=launches {
        let before = lane.filled(8 * MIB, value)?;
        // SAFETY: the graph uses only the pool's memory, and `wrong`, which outlives the launch.
        unsafe { graph.launch(&stream) }?;
        let beside = other.filled(8 * MIB, value)?;
        other.expect_later(&beside, value)?;
        lane.expect_later(&before, value)?;
    }
    lane.finish().and(other.finish())?;
    Ok(format!("{launches} launches among other work"))
}

fn pinned(kernels: &Kernels, rounds: usize) -> Result<String> {
    const WORDS: usize = 16 << 10;
    let (pool, pinned) = (Pool::new(0)?, PinnedPool::new(0)?);
    let mut lane = Lane::new(kernels, &pool)?;
    let stream = cudarc(&lane.stream)?.clone();
    let mut buffer = lane.filled(4 * WORDS, 0)?;
    let uploads = 10 * rounds as u32;
    for value in 1..=uploads {
        kernels.spin(&stream, DELAY)?;
        stream
            .memcpy_htod(&PinnedBuffer::from_slice(&pinned, &vec![value; WORDS])?, &mut buffer)?;
        lane.expect_later(&buffer, value)?;
    }
    let mut back = PinnedBuffer::zeroed(&pinned, WORDS)?;
    stream.memcpy_dtoh(&buffer, &mut back)?;
    ensure!(back.to_vec()?.iter().all(|&word| word == uploads), "a download was read too early");
    lane.finish()?;
    Ok(format!("{uploads} uploads, each freed before it ran"))
}

fn limit(kernels: &Kernels, _: usize) -> Result<String> {
    let pool = Pool::new(0)?;
    pool.set_limit(Some(256 * MIB));
    let (mut first, mut second) = (Lane::new(kernels, &pool)?, Lane::new(kernels, &pool)?);
    let held = first.filled(160 * MIB, 1)?;
    match second.stream.builder().zeroed(160 * MIB) {
        Err(Error::OutOfMemory(_)) => {}
        Err(error) => return Err(error.into()),
        Ok(_) => bail!("the pool went past its limit"),
    }
    first.expect_later(&held, 1)?;
    drop(held);
    let next = second.filled(160 * MIB, 2)?;
    second.expect_later(&next, 2)?;
    first.finish().and(second.finish())?;
    drop((next, first, second));
    pool.trim();
    let left = pool.stats().resident;
    ensure!(left == 0, "{left} bytes are left after a trim");
    Ok("a request is refused, fits after a free, and all is given back".into())
}

/// The graph holds the block's address, and must find its contents in new memory there.
fn pausing(kernels: &Kernels, _: usize) -> Result<String> {
    if !kernels.context.has_virtual_memory()? {
        return Ok("not possible, since cuda:0 has no virtual memory management".into());
    }
    let pool = Pool::new(0)?;
    let region = pool.region("doctor")?;
    let (mut lane, kept) =
        (Lane::new(kernels, &pool)?, Lane::new(kernels, region)?.filled(64 * MIB, 5)?);
    lane.expect_later(&kept, 5)?;
    let stream = lane.stream.clone();
    let (graph, recorded) = stream.capture(|| Ok(lane.expect_later(&kept, 5)))?;
    recorded?;
    // SAFETY: nothing uses the block until the resume, and it outlives the launch.
    unsafe {
        region.pause(Contents::Keep)?;
        lane.filled(64 * MIB, 6)?;
        region.resume()?;
        graph.launch(&stream)?;
    }
    lane.finish()?;
    Ok("a graph reads the same contents at the same address".into())
}

fn peers(kernels: &Kernels, _: usize) -> Result<String> {
    if device_count()? < 2 {
        return Ok("not tried, since there is no cuda:1".into());
    }
    // On a shared machine it may be full, or another process's alone. That is no fault of the pool's.
    let (peer, free) = match Context::open(1).and_then(|peer| Ok((peer, peer.memory()?.free))) {
        Ok(found) => found,
        Err(error) => return Ok(format!("not tried, since cuda:1 cannot be used: {error}")),
    };
    if free < 256 * MIB {
        return Ok("not tried, since cuda:1 is full".into());
    }
    if !kernels.context.can_access(peer)? {
        return Ok("not tried, since cuda:0 cannot reach cuda:1".into());
    }
    let (far, mut lane) = (Pool::new(1)?, Lane::new(kernels, &Pool::new(0)?)?);
    far.grant_access(0)?;
    let stream = far.stream()?;
    for byte in 1..=8 {
        let buffer = Buffer::new(stream.builder().filled(8 * MIB, byte)?)?;
        lane.expect_later(&buffer, u32::from_ne_bytes([byte; 4]))?;
    }
    lane.finish()?;
    Ok("kernels on cuda:0 read blocks of cuda:1".into())
}
