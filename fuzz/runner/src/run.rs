//! One run of a target under libFuzzer, and what its log says.

use std::fs::{self, File};
use std::mem;
use std::num::NonZero;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::target::Target;
use crate::tree::{Build, Tree};
use crate::{corpus, seeds};

#[derive(Clone, Copy)]
pub enum Job {
    /// Runs each committed input.
    Replay(Build),
    /// Fuzzes for this many seconds from all known inputs, and adds to them.
    Explore(NonZero<u32>),
    /// Fuzzes for this many seconds from the committed inputs alone, and keeps nothing.
    Trial(NonZero<u32>),
}

impl Job {
    pub fn build(self) -> Build {
        match self {
            Self::Replay(build) => build,
            Self::Explore(_) | Self::Trial(_) => Build::Fuzzing,
        }
    }
}

pub struct Outcome {
    pub runs: u64,
    /// Processor time, which other programs on the machine change little.
    pub cpu: Duration,
    /// The edges that were reached, of all the `edges` in the program and its dependencies. A plain
    /// build has none.
    pub covered: u64,
    pub edges: u64,
    pub failure: Option<Failure>,
}

pub struct Failure {
    pub input: PathBuf,
    /// The panic's place and message, or else what libFuzzer saw.
    pub report: String,
}

pub fn run(tree: &Tree, target: &Target, job: Job) -> Result<Outcome> {
    let (scratch, artifacts) =
        (tree.scratch(&target.name)?, tree.path("fuzz/artifacts").join(&target.name));
    fs::create_dir_all(&artifacts)?;
    let inputs = match job {
        Job::Explore(_) => corpus::known(tree, target)?,
        Job::Replay(_) | Job::Trial(_) => {
            let inputs = scratch.join("inputs");
            seeds::unpack(tree.root(), &target.name, &inputs)?;
            inputs
        }
    };
    let mut command = tree.command(target, job.build());
    command.arg(inputs).arg(format!("-artifact_prefix={}/", artifacts.display()));
    match job {
        Job::Replay(_) => command.arg("-runs=0"),
        // Inputs have their full length from the start, and quick ones are mutated more often.
        Job::Explore(seconds) | Job::Trial(seconds) => command
            .args([format!("-max_total_time={seconds}"), format!("-max_len={}", target.max_len)])
            .args(["-len_control=0", "-entropic_scale_per_exec_time=1"]),
    };
    let (log, before) = (scratch.join("log"), children_cpu());
    let status = command.arg("-print_final_stats=1").stderr(File::create(&log)?).status()?;
    let (cpu, text) = (children_cpu() - before, fs::read(&log)?);
    let text = String::from_utf8_lossy(&text);
    let failure = (!status.success()).then(|| {
        failure(&text).with_context(|| format!("{} ended with {status}; see {log:?}", target.name))
    });
    let number = |label| last_after(&text, label).and_then(|it| it.split(' ').next()?.parse().ok());
    Ok(Outcome {
        runs: number("stat::number_of_executed_units:").unwrap_or(0),
        covered: number(" cov:").unwrap_or(0),
        edges: number("PC tables (").unwrap_or(0),
        failure: failure.transpose()?,
        cpu,
    })
}

/// The rest of the last line that has `label`.
fn last_after<'a>(log: &'a str, label: &str) -> Option<&'a str> {
    Some(log.rsplit_once(label)?.1.lines().next()?.trim())
}

fn failure(log: &str) -> Option<Failure> {
    let input = last_after(log, "Test unit written to")?.into();
    let report = match log.split_once("panicked at ") {
        Some((_, panic)) => panic.lines().take(2).collect::<Vec<_>>().join(" "),
        None => last_after(log, "ERROR: libFuzzer:")?.into(),
    };
    Some(Failure { input, report })
}

/// The processor time of all the children that have ended.
fn children_cpu() -> Duration {
    // SAFETY: zeros are a valid `rusage`, and the call only fills it in.
    let usage = unsafe {
        let mut usage = mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let duration = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
    duration(usage.ru_utime) + duration(usage.ru_stime)
}
