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
    ///
    /// The library is sought beside this command and in ../lib. It goes first in LD_PRELOAD, and if
    /// its folder has a space in its name, that folder also goes first in LD_LIBRARY_PATH.
    Run(run::Args),
    /// Run a program, and say which lines hold its memory and which keep growing
    ///
    /// The summary goes to standard error. It lists what was live at the end if that is at least a
    /// tenth of the peak, and includes there what CPython frees as it exits. Python's small objects
    /// are seen because PYTHONMALLOC is set to malloc, unless it is set already.
    ///
    /// Child processes are profiled too, until the first process ends. The overall peak is the sum
    /// of each process's own peak, over the processes that were running when the total was highest.
    /// A forked child's inherited blocks count for its parent, and shared memory counts in each
    /// process that holds it. A process that starts as another user or in another PID namespace is
    /// left out. This command keeps the stacks of every process that has ended, so its memory grows
    /// with their number.
    ///
    /// In case this command is killed, it writes the file every few seconds. Those checkpoints have
    /// a Python program's lines, but no native symbols. Signals are passed on, so one that is sent
    /// to the whole process group arrives twice.
    Profile(profile::Args),
    /// Run a program on each installed allocator, and compare its time and memory
    ///
    /// Each figure is shown as its median, its range and its change from the first allocator. A
    /// change is "within the noise" if it is under 1%, or if a Mann-Whitney test at the 5% level
    /// cannot tell the two sets of runs apart. The report warns if the command's busiest process
    /// did not load the allocator under test.
    ///
    /// Wall time ends with the command's own process. CPU time and page faults cover every process
    /// that the command starts, except one whose parent ignores SIGCHLD.
    ///
    /// Peak memory is the sum of those processes' PSS, and needs Linux 5.3. A memfd or a file in a
    /// tmpfs counts once and whole, mapped or not. Without root, such a file that has neither a
    /// name nor a descriptor counts only by its mapped pages. Memory is sampled every 10 ms, or
    /// less often if that would take over 5% of a core.
    ///
    /// Every run gets the same standard input, which is empty in place of a terminal. After a run
    /// fails, the comparison goes on with the other allocators, unless the failure was on the first
    /// one. Ctrl-C reports the complete rounds. Processes that outlive a run, daemons included, get
    /// SIGTERM after two seconds and SIGKILL after four.
    Compare(compare::Args),
    /// Draw a profile or a trace as one HTML page: what held the most, and what kept growing
    ///
    /// A profile's page shows 25 rows of each list, the 2,000 largest stacks, and 5,000 source
    /// lines. A profile may unpack to 256 MiB.
    ///
    /// A trace's page groups blocks by tag, or by size in a heap recording, which has no tags. A
    /// group "kept growing" if the least that it had live rose steadily, by over 5%, into the last
    /// fifth of the trace. So a leak that is freed at exit counts, and a cache that fills early
    /// does not. The chart has 4,096 intervals and keeps the extremes of each, so it loses no
    /// spike, but zooming shows nothing finer.
    ///
    /// What a static plan would save is the peak reserved memory minus the best plan that a
    /// one-second search finds. On the host, that peak is the lower of the recorded and the
    /// replayed one. Only the largest 200,000 blocks are planned. The rest count without the
    /// allocator's rounding, so the saving is overstated where there are many.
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
    ///
    /// Each block is aligned to 64 bytes and written in full, on one thread and without pauses. A
    /// file is checked to its end first, and a pipe as it is replayed.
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
