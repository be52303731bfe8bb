//! The `tensalloc` command.

mod memory;
mod progress;
mod replay;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOC: tensalloc::Tensalloc = tensalloc::Tensalloc;

/// Tools for tensalloc, a lock-free allocator for tensor workloads
#[derive(Parser)]
#[command(name = "tensalloc", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Replay an allocation trace, writing each block, and report time and peak memory
    Replay(replay::Args),
}

fn main() -> ExitCode {
    let report = match Cli::parse().command {
        Command::Replay(args) => replay::run(&args),
    };
    match report.and_then(|report| print(&report)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // If standard error is closed too, the exit status is all that is left.
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn print(report: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{report}") {
        // The reader has all it wants, as with `| head`.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}
