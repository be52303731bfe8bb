//! `tensalloc compare`: runs the user's command on each allocator in turn, and reports the costs.

#[cfg(target_os = "linux")]
mod allocator;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
mod report;
#[cfg(target_os = "linux")]
mod rounds;
#[cfg(target_os = "linux")]
mod tree;
#[cfg(target_os = "linux")]
mod trial;

use std::ffi::OsString;

#[cfg(target_os = "linux")]
pub use rounds::run;

const ALLOCATORS: [&str; 5] = ["glibc", "tensalloc", "jemalloc", "tcmalloc", "mimalloc"];

#[derive(clap::Args)]
#[command(after_help = "The command runs many times, so choose one that ends within a minute and \
    can be repeated. Its output is shown only if it fails, and the exit status is then 1.")]
pub struct Args {
    /// How often to run the command on each allocator. It takes 4 to tell a difference from noise
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// How many runs come first, unmeasured, to fill the file cache
    #[arg(long, value_name = "N", default_value_t = 1)]
    warmup: u16,
    /// The allocators to run, with commas between. The others are compared with the first
    /// [default: all that are installed]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', value_parser = ALLOCATORS)]
    allocators: Vec<String>,
    /// Print JSON, with the figures of every run
    ///
    /// Its keys are command, rounds, interrupted, not_installed and allocators. Each allocator has a
    /// name, library, loaded, failure and runs, and four metrics: wall_seconds, cpu_seconds, faults
    /// and peak_bytes. A metric has a median, min and max, its ratio to the first allocator's, and
    /// within_noise. A run has the value of each metric, with user_seconds, system_seconds,
    /// major_faults, leftovers, memory_samples, and memory_highs as pairs of seconds and bytes.
    #[arg(long)]
    json: bool,
    /// Print the file that this process's `malloc` is in. It is how an allocator is proved to load
    #[arg(long, hide = true, exclusive = true)]
    print_malloc: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[cfg(not(target_os = "linux"))]
pub fn run(_: &Args) -> anyhow::Result<String> {
    anyhow::bail!("`compare` needs Linux with glibc")
}
