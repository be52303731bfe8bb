//! The `main` of every allocator's binary: `on-NAME WORKLOAD [THREADS]`, or `on-NAME PATTERN PAIRS`.

use std::error::Error;
use std::io::{self, Read};
use std::num::NonZero;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, fs, iter, process};

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::block::Buffer;
use crate::harness::{KIB, MIB};
use crate::{ALL, Job, pairs, tensor, trace};

/// In place of a workload: writes and frees [`PROBE_BYTES`], then lets the allocator purge.
pub const PURGE_PROBE: &str = "purge-probe";
/// How much [`PURGE_PROBE`] frees.
pub const PROBE_BYTES: usize = 64 * MIB;

/// In place of a workload: works for [`BUSY`], prints a line, and sleeps until stdin closes.
pub const BUSY_THEN_IDLE: &str = "busy-then-idle";
/// How long [`BUSY_THEN_IDLE`] works.
pub const BUSY: Duration = Duration::from_secs(2);
/// What [`BUSY_THEN_IDLE`] keeps live throughout, as a server keeps its weights.
pub const WEIGHTS: usize = 64 * MIB;

/// What a binary says about its global allocator.
pub trait Subject {
    /// The name, version and purge settings, as the running allocator reports them.
    fn describe(&self) -> String;

    /// Runs whatever purging the settings allow, without waiting for a timer.
    fn collect(&self) {}

    /// Runs `work`. Returns the seconds to report, if they are not those of the whole process.
    fn run(&self, work: &mut dyn FnMut()) -> Option<f64> {
        work();
        None
    }
}

/// The line of JSON that a run prints.
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub allocator: String,
    pub checksum: u64,
    pub peak_rss: u64,
    pub final_rss: u64,
    /// See [`Subject::run`].
    pub seconds: Option<f64>,
}

/// Runs the workload that the command line names.
pub fn main(subject: &dyn Subject) -> ExitCode {
    let Err(error) = run(subject) else {
        return ExitCode::SUCCESS;
    };
    let names: Vec<_> = ALL.iter().map(|workload| workload.name).collect();
    eprintln!("error: {error}\nusage: on-ALLOCATOR WORKLOAD [THREADS, default 2]");
    eprintln!("workloads: {}", names.join(" "));
    ExitCode::FAILURE
}

fn run(subject: &dyn Subject) -> Result<(), Box<dyn Error>> {
    let mut args = env::args().skip(1);
    let name = args.next().ok_or("no workload given")?;
    let count = args.next().map_or(Ok(2), |n| n.parse().map(NonZero::get))?;
    let mut seconds = None;
    let checksum = match name.as_str() {
        PURGE_PROBE => {
            let checksum = Buffer::filled(PROBE_BYTES, 1).finish();
            subject.collect();
            checksum
        }
        BUSY_THEN_IDLE => return busy_then_idle(count),
        name => match pairs::PATTERNS.iter().find(|pattern| pattern.0 == name) {
            Some((_, make_pairs)) => make_pairs(count),
            None => {
                let mut checksum = Ok(0);
                seconds = subject.run(&mut || checksum = workload(name, count));
                checksum?
            }
        },
    };
    let outcome = Outcome {
        // Not `ru_maxrss`, which survives `exec` and so starts at the parent's peak.
        peak_rss: memory(process::id(), "VmHWM:")?,
        final_rss: rss(process::id())?,
        allocator: subject.describe(),
        checksum,
        seconds,
    };
    println!("{}", serde_json::to_string(&outcome)?);
    Ok(())
}

fn workload(name: &str, threads: usize) -> Result<u64, String> {
    let workload = ALL.iter().find(|workload| workload.name == name);
    match workload.ok_or(format!("no workload is called {name}"))?.job {
        Job::Code(run) => Ok(run(threads)),
        Job::Trace => env::current_exe()
            .and_then(|exe| trace::replay(&trace::packed_path(&exe.with_file_name(""), name)))
            .map_err(|error| format!("{name}: {error}; `cargo compare build` packs the traces")),
    }
}

fn busy_then_idle(threads: usize) -> Result<(), Box<dyn Error>> {
    let start = Instant::now();
    let _weights = Buffer::filled(WEIGHTS, 1);
    // The workers outlive the work, as a server's do: thread exit would prompt some to purge.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
    pool.broadcast(|worker| {
        let steps = iter::repeat(()).take_while(|()| start.elapsed() < BUSY);
        tensor::buffers::churn(&mut Rng::with_seed(worker.index() as u64), steps)
    });
    println!("idle");
    io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}

/// The resident bytes of a process.
pub fn rss(pid: u32) -> io::Result<u64> {
    memory(pid, "VmRSS:")
}

fn memory(pid: u32, field: &str) -> io::Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    let kib = value.and_then(|value| value.trim_end_matches("kB").trim().parse::<u64>().ok());
    kib.map(|kib| kib * KIB as u64)
        .ok_or_else(|| io::Error::other(format!("process {pid} reports no {field}")))
}
