//! Measures one process, from its start to its exit.

use std::hint::black_box;
use std::io;
use std::mem::MaybeUninit;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use memmap2::{Advice, MmapMut};
use workloads::program::Outcome;

pub struct Run {
    pub outcome: Outcome,
    pub wall_seconds: f64,
    /// In the program and in the kernel, on all threads.
    pub cpu_seconds: f64,
    pub faults: u64,
}

/// Writes `bytes` of memory and frees them, so that the next process finds them backed.
///
/// A virtual machine may hand free pages to its host within seconds. Their next touch is then many
/// times slower, which would charge a run for how little memory its predecessor used.
pub fn prime_memory(bytes: usize) -> io::Result<()> {
    let mut memory = MmapMut::map_anon(bytes)?;
    // Only faster: a kernel without huge pages refuses, and small ones do as well.
    _ = memory.advise(Advice::HugePage);
    memory.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
    black_box(&memory);
    Ok(())
}

/// Runs `command`. No other child may be reaped meanwhile, or its usage would be counted too.
pub fn measure(mut command: Command) -> Result<Run> {
    let (cpu_before, faults_before) = usage_of_children()?;
    let start = Instant::now();
    let output = command.stderr(Stdio::piped()).output()?;
    let wall_seconds = start.elapsed().as_secs_f64();
    let (cpu, faults) = usage_of_children()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{}\n{stderr}", output.status);
    let outcome: Outcome = serde_json::from_slice(&output.stdout).context("reading the outcome")?;
    Ok(Run {
        wall_seconds: outcome.seconds.unwrap_or(wall_seconds),
        outcome,
        cpu_seconds: cpu - cpu_before,
        faults: faults - faults_before,
    })
}

/// The CPU seconds and page faults of all reaped children.
fn usage_of_children() -> io::Result<(f64, u64)> {
    let mut usage = MaybeUninit::uninit();
    // SAFETY: the pointer is valid for a `rusage`, which a call that succeeds fills.
    let usage = unsafe {
        if libc::getrusage(libc::RUSAGE_CHILDREN, usage.as_mut_ptr()) != 0 {
            return Err(io::Error::last_os_error());
        }
        usage.assume_init()
    };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let cpu = seconds(usage.ru_utime) + seconds(usage.ru_stime);
    Ok((cpu, (usage.ru_minflt + usage.ru_majflt) as u64))
}
