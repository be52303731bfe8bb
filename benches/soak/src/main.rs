//! `cargo soak [MINUTES]`: mixed sizes, threads that come and go, and forks. It fails if a block loses
//! its contents, or if RSS or the number of mappings creeps.

use std::error::Error;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, fs, io, mem, thread};

use fastrand::Rng;

#[global_allocator]
static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;

/// The run is reported in this many parts. The first warms the heap up.
const PARTS: u32 = 10;
/// How much higher the last part's medians may be than the highest of the first half.
const CREEP: f64 = 1.1;

/// Blocks that outlive the threads that made them, by size: how many, and up to which power of two.
const SHELVES: [(usize, u32); 3] = [(100_000, 10), (2_000, 18), (40, 24)];

type Shelf = Vec<Mutex<Vec<u8>>>;

fn check(block: &[u8]) {
    let same = block.iter().step_by(509).chain(block.last()).all(|byte| *byte == block[0]);
    assert!(same, "a block of {} bytes has changed", block.len());
}

/// Replaces or resizes blocks at random, spending about as long on each shelf.
fn churn(shelves: &[Shelf], rng: &mut Rng) {
    for (shelf, (count, bits)) in shelves.iter().zip(SHELVES) {
        for _ in 0..count / 20 {
            let octave = 1 << rng.u32(bits - 8..bits);
            let size = rng.usize(octave..2 * octave);
            let mut slot = shelf[rng.usize(..count)].lock().expect("no worker has panicked");
            let mut block = mem::take(&mut *slot);
            check(&block);
            match (rng.u8(..4), block.first()) {
                (0, Some(&byte)) => {
                    block.resize(size, byte);
                    block.shrink_to_fit();
                }
                (1, _) => block = vec![0; size],
                _ => block = vec![rng.u8(1..); size],
            }
            *slot = block;
        }
    }
}

/// Forks a child that allocates and frees, while other threads are inside the heap.
fn fork(rng: &mut Rng) -> io::Result<()> {
    // SAFETY: the child uses only the heap, which survives a fork, and then leaves at once.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let blocks: Vec<_> = (0..200).map(|_| vec![7u8; 1 << rng.u32(3..20)]).collect();
        blocks.into_iter().for_each(|block| check(&block));
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(0) };
    }
    let mut status = 0;
    // SAFETY: `status` is writable.
    if child < 0 || unsafe { libc::waitpid(child, &mut status, 0) } < 0 {
        return Err(io::Error::last_os_error());
    }
    if status == 0 { Ok(()) } else { Err(io::Error::other(format!("a child ended with {status}"))) }
}

/// RSS in KiB, and the number of mappings.
fn sample() -> Result<[usize; 2], Box<dyn Error>> {
    let status = fs::read_to_string("/proc/self/status")?;
    let rss = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?;
    let mappings = fs::read_to_string("/proc/self/maps")?.lines().count();
    Ok([rss.trim_end_matches("kB").trim().parse()?, mappings])
}

fn main() -> Result<(), Box<dyn Error>> {
    let minutes = env::args().nth(1).map_or(Ok(30.0), |text| text.parse::<f64>())?;
    let part = Duration::try_from_secs_f64(60.0 * minutes)? / PARTS;
    let shelves = SHELVES.map(|(count, _)| (0..count).map(|_| Mutex::default()).collect::<Shelf>());
    let (mut rng, mut medians) = (Rng::with_seed(1), Vec::new());
    println!("part  rounds  RSS in MiB  mappings");
    for number in 1..=PARTS {
        let (start, mut samples) = (Instant::now(), Vec::new());
        while samples.is_empty() || start.elapsed() < part {
            thread::scope(|scope| {
                for _ in 0..rng.u8(1..=12) {
                    let (shelves, mut rng) = (&shelves, rng.fork());
                    scope.spawn(move || churn(shelves, &mut rng));
                }
                fork(&mut rng)
            })?;
            samples.push(sample()?);
        }
        let median = [0, 1].map(|column| {
            samples.sort_unstable_by_key(|sample| sample[column]);
            samples[samples.len() / 2][column]
        });
        println!("{number:4} {:7} {:11} {:9}", samples.len(), median[0] / 1024, median[1]);
        medians.push(median);
    }
    for (column, name) in ["RSS", "the number of mappings"].into_iter().enumerate() {
        let early = medians[..medians.len() / 2].iter().map(|median| median[column]).max();
        if medians[medians.len() - 1][column] as f64 > CREEP * early.unwrap_or(0) as f64 {
            return Err(format!("{name} crept up").into());
        }
    }
    Ok(())
}
