//! `tensalloc profile`: runs a program with the sampler on, and says which lines hold its memory.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod checkpoints;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod child;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod session;

use std::ffi::OsString;
use std::path::PathBuf;

#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub use session::run;
use tensalloc::profile::sampler::DEFAULT_INTERVAL;

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the program's, 128 plus the signal that ended it, or else 125 if \
    tensalloc failed, 126 if the program cannot be run, and 127 if it was not found."
)]
pub struct Args {
    /// Where to write the profile, for `tensalloc report` and `go tool pprof`
    ///
    /// Its size follows the number of distinct stacks, and not the length of the run. Its sample
    /// types are peak_space (the default), growth_per_second, inuse_space, alloc_space and the two
    /// counts of objects. Its tags are memory and scope.
    #[arg(short, long, value_name = "FILE", default_value = "tensalloc.pprof")]
    output: PathBuf,
    /// The mean distance between samples, such as 64K. Every large block of this size or more is one
    ///
    /// Each live sample takes at least a page, so an interval of 4K can double a program's memory.
    #[arg(long, value_name = "BYTES", default_value_t = DEFAULT_INTERVAL, value_parser = interval)]
    interval: usize,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

fn interval(text: &str) -> anyhow::Result<usize> {
    let bytes = crate::memory::parse_size(text)?.try_into()?;
    anyhow::ensure!(bytes > 0, "it must be at least one byte");
    Ok(bytes)
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn run(_: &Args) -> anyhow::Result<String> {
    anyhow::bail!("`profile` needs Linux with glibc")
}
