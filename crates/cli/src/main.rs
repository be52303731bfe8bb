//! The `tensalloc` command.

mod compare;
mod doctor;
mod events;
mod exhaustion;
mod gpu;
mod memory;
mod output;
mod plan;
mod profile;
mod progress;
mod replay;
mod report;
mod run;
mod source;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};

#[global_allocator]
static ALLOC: exhaustion::OrExit = exhaustion::OrExit;

/// Tools for tensalloc, a lock-free allocator for tensor workloads
#[derive(Parser)]
#[command(name = "tensalloc", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a program with tensalloc as its malloc
    Run(run::Args),
    /// Run a program, and say which lines hold its memory and which keep growing
    Profile(profile::Args),
    /// Run a program on each installed allocator, and compare its time and memory
    Compare(compare::Args),
    /// Draw a profile or a trace as one HTML page: what held the most, and what kept growing
    Report(report::Args),
    /// Give every buffer of a trace or a CSV file an offset in one block
    ///
    /// The search ends when the plan is optimal, when its time is up, or at Ctrl-C or SIGTERM, and
    /// the best plan so far is always written. A second signal ends the process. With too little
    /// memory to search, you get the first plan.
    ///
    /// In a trace, time is the number of the event, a block that is never freed lives to the end,
    /// and buffers are 64-byte aligned. An id that is used again becomes 7_2, 7_3 and so on. With
    /// several streams, the plan holds only if they keep to the trace's order, and the command
    /// warns of that.
    Plan(plan::Args),
    /// Say what this machine offers, and what to change
    ///
    /// It changes nothing itself. Without --gpu, it always exits with status 0.
    Doctor(doctor::Args),
    /// Replay an allocation trace, writing each block, and report time and peak memory
    Replay(replay::Args),
}

fn main() -> ExitCode {
    // Under `run`, `TENSALLOC_LIMIT` is for the program. The commands that read traces apply it.
    tensalloc::set_limit(None);
    let report = match Cli::parse().command {
        Command::Run(args) => run::run(&args),
        Command::Compare(args) => compare::run(&args),
        Command::Profile(args) => profile::run(&args),
        Command::Report(args) => report::run(&args),
        Command::Plan(args) => plan::run(&args),
        Command::Doctor(args) => doctor::run(&args),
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
