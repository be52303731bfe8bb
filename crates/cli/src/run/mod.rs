//! `tensalloc run`: becomes the program, with the preloaded library in its environment.

#[cfg(target_os = "linux")]
pub mod launch;
#[cfg(target_os = "linux")]
pub mod library;
#[cfg(target_os = "linux")]
pub mod program;
#[cfg(target_os = "linux")]
mod record;

use std::ffi::OsString;
use std::path::PathBuf;

#[cfg(target_os = "linux")]
pub use launch::run;

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the program's, or else 125 if tensalloc failed, 126 if \
    the program cannot be run, and 127 if it was not found."
)]
pub struct Args {
    /// Record every call to TRACE, and those of child processes to TRACE.PID. The files of an
    /// earlier recording there are removed
    ///
    /// A file there that is not a heap recording is refused, and left as it is.
    #[arg(long, value_name = "TRACE")]
    record: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[cfg(not(target_os = "linux"))]
pub fn run(_: &Args) -> anyhow::Result<String> {
    anyhow::bail!("`run` needs Linux with glibc")
}
