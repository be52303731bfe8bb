//! Times a 64-byte allocation and free with the profiler and the heap recording off and on.
//!
//! ```sh
//! cargo run --release --example profile_cost
//! ```

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;
use std::{env, fs, process, thread};

use tensalloc::Storage;
use tensalloc::profile::{self, Profiler};

#[global_allocator]
static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;

const PAIRS: u32 = 200_000;
const RUNS: usize = 5;

/// Prints the median nanoseconds that `pair` takes, on one thread and on each of two.
fn time(label: &str, pair: fn()) {
    let [one, two] = [1, 2].map(|threads| {
        let mut runs = [(); RUNS].map(|()| {
            let started = Instant::now();
            thread::scope(|scope| {
                for _ in 0..threads {
                    scope.spawn(|| (0..PAIRS).for_each(|_| pair()));
                }
            });
            (started.elapsed() / PAIRS).as_nanos()
        });
        runs.sort_unstable();
        runs[RUNS / 2]
    });
    println!("{label:24}{one:6} ns on one thread{two:6} ns on two");
}

fn main() -> Result<(), Box<dyn Error>> {
    let storage = || drop(black_box(Storage::zeroed(64)));
    time("Storage, not profiled", storage);
    let profiler = Profiler::start()?;
    time("Storage, profiled", storage);
    drop(profiler);

    let boxed = || drop(black_box(Box::new([0_u8; 64])));
    time("Box, not recorded", boxed);
    let path = env::temp_dir().join(format!("profile-cost-{}.trace", process::id()));
    profile::start_recording(&path)?;
    time("Box, recorded", boxed);
    profile::stop_recording()?;
    Ok(fs::remove_file(path)?)
}
