//! Samples each allocator's RSS through a busy-then-idle run.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use workloads::program::{self, BUSY, BUSY_THEN_IDLE};

use crate::allocators::Allocator;
use crate::programs::Programs;
use crate::results::MIB;

/// Long enough to show what happens in the ten seconds that tensalloc may take.
pub const IDLE: Duration = Duration::from_secs(12);
const INTERVAL: Duration = Duration::from_millis(50);
/// Few, because all the processes hold their memory at once: up to 0.5 GiB for each thread.
const THREADS: usize = 2;

pub struct Curve {
    pub allocator: &'static Allocator,
    /// Seconds since the start, and MiB resident.
    pub points: Vec<(f64, f64)>,
}

/// Starts each allocator when the one before has gone idle, so that no two are busy at once.
pub fn measure(
    allocators: impl Iterator<Item = &'static Allocator>,
    programs: &Programs,
) -> Result<Vec<Curve>> {
    let mut samplers = Vec::new();
    for allocator in allocators {
        eprintln!("{BUSY_THEN_IDLE} on {}", allocator.name);
        let mut command = allocator.command(programs, BUSY_THEN_IDLE, THREADS);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        let mut stdout = BufReader::new(child.stdout.take().unwrap());
        samplers.push(thread::spawn(move || {
            let points = sample(child.id());
            // Waiting closes the child's stdin, which is its signal to exit.
            let status = child.wait()?;
            ensure!(status.success(), "{}: {status}", allocator.name);
            points.map(|points| Curve { allocator, points })
        }));
        stdout.read_line(&mut String::new())?;
    }
    samplers.into_iter().map(|s| s.join().unwrap()).collect()
}

fn sample(pid: u32) -> Result<Vec<(f64, f64)>> {
    let start = Instant::now();
    let mut points = Vec::new();
    while start.elapsed() < BUSY + IDLE {
        let rss = program::rss(pid)? as f64 / MIB;
        points.push((start.elapsed().as_secs_f64(), rss));
        thread::sleep(INTERVAL);
    }
    Ok(points)
}
