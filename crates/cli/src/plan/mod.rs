//! `tensalloc plan`.

mod input;
mod interrupt;
mod picture;
mod summary;
mod table;

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use tensalloc::Device;
use tensalloc::plan::{Plan, PlanError, Problem};
use tensalloc::profile::sampled::Bytes;

use crate::memory;
use crate::output::Output;
use crate::source::{self, is_standard_stream};
use summary::{Ending, Summary};
use table::Table;

/// About the memory that a search takes for a buffer.
const SEARCH_BYTES: usize = 800;

#[derive(clap::Args)]
#[command(after_help = format!(
    "Limits: {} blocks or rows, on any number of streams; and TENSALLOC_LIMIT, or else the memory \
     available. Past one, the exit status is 1 and no file is changed.",
    HumanCount(Problem::MAX_BUFFERS as u64),
))]
pub struct Args {
    /// A trace, or a CSV with the columns id,lower,upper,size and perhaps alignment; - for
    /// standard input
    file: PathBuf,

    /// How long to look for a smaller plan. 0 gives the first one. Ctrl-C keeps the best so far
    #[arg(long, value_name = "N", default_value = "10", value_parser = parse_seconds)]
    #[arg(allow_negative_numbers = true)]
    seconds: Duration,

    /// Write the buffers and their offsets here, or - for standard output
    #[arg(short, long, value_name = "PLAN.csv")]
    output: Option<PathBuf>,

    /// Draw the plan, over time and address
    #[arg(long, value_name = "PICTURE")]
    svg: Option<PathBuf>,

    /// Whose blocks to plan, in a trace of several devices: cpu or cuda:N
    #[arg(long)]
    device: Option<Device>,

    /// Print the summary as one JSON object
    ///
    /// Its keys are buffers, lower_bound_bytes, first_total_bytes and first_seconds (for the plan
    /// before the search), total_bytes, seconds, and ended, which is "optimal", "time",
    /// "interrupted" or "memory".
    #[arg(long)]
    json: bool,
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds.ok_or("give a number of seconds, such as 0, 2.5 or 60")
}

/// Writes the plan and its picture, and returns what goes to standard output.
pub fn run(args: &Args) -> Result<String> {
    memory::limit_heap(memory::budget());
    let prints = args.output.as_deref().is_some_and(is_standard_stream);
    ensure!(!args.svg.as_deref().is_some_and(is_standard_stream), "--svg needs a file's name");
    // A place that cannot be written is reported now, and not after the search.
    let csv = args.output.as_deref().filter(|_| !prints).map(Output::probe).transpose()?;
    let svg = args.svg.as_deref().map(Output::probe).transpose()?;
    ensure!(
        !csv.iter().zip(&svg).any(|(csv, svg)| csv.is(svg)),
        "--output and --svg name the same file"
    );
    ensure!(
        !csv.iter().chain(&svg).any(|output| output.replaces(&args.file)),
        "the input would be replaced: give --output and --svg other names"
    );

    let name = source::name(&args.file);
    let in_file = || name.display().to_string();
    let mut table = input::read(&args.file, args.device).with_context(in_file)?;
    for warning in &table.warnings {
        let _ = writeln!(io::stderr(), "warning: {}: {warning}", name.display());
    }
    let (problem, plan, summary) = solve(&mut table, args.seconds).with_context(in_file)?;

    if let Some(csv) = &csv {
        csv.write(|file| table.write(&problem, &plan, file))?;
    }
    if let Some(svg) = &svg {
        // Pictures get passed around, and the folder is nobody else's business.
        let title = name.file_name().unwrap_or_default().to_string_lossy();
        svg.write(|file| picture::draw(&title, &table, &problem, &plan, file))?;
    }
    let report = match &args.output {
        _ if args.json => summary.to_json().to_string(),
        Some(_) => summary.to_string(),
        None => format!("{summary}\noffsets      not saved: give --output PLAN.csv"),
    };
    if !prints {
        return Ok(report);
    }
    let _ = writeln!(io::stderr(), "{report}");
    let mut text = Vec::new();
    table.write(&problem, &plan, &mut text)?;
    let text = String::from_utf8(text).ok();
    let mut text =
        text.context("some ids are not UTF-8: give --output a file, which keeps them")?;
    // Printing ends the last line.
    text.pop();
    Ok(text)
}

fn solve(table: &mut Table, budget: Duration) -> Result<(Problem, Plan, Summary)> {
    let is_interrupted = interrupt::catch().context("cannot catch Ctrl-C")?;
    let started = Instant::now();
    let bar = progress_bar(budget);
    let problem = table.take_problem()?;
    let mut plan = problem.greedy().map_err(|error| table.explain(error))?;
    let (first_total, first_time) = (plan.total(), started.elapsed());
    let (left, needed) = (budget.saturating_sub(first_time), table.rows() * SEARCH_BYTES);
    let mut has_memory = left.is_zero() || table::can_allocate(needed);
    if has_memory {
        let searched = problem.improve(&mut plan, left, |progress| {
            let ratio = summary::ratio(progress.total, problem.lower_bound());
            bar.set_message(format!("{}, {ratio:.4}x the bound", Bytes(progress.total)));
            bar.set_position(started.elapsed().as_millis() as u64);
            if is_interrupted() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        match searched {
            // Under `ulimit -v`, there may be no room for their stacks.
            Err(error @ PlanError::NoThreads(_)) => {
                let _ = bar.suspend(|| writeln!(io::stderr(), "warning: {error}"));
                has_memory = false;
            }
            searched => searched?,
        }
    }
    let ending = match (plan.is_optimal(), is_interrupted()) {
        (true, _) => Ending::Optimal,
        (false, true) => Ending::Interrupted,
        (false, false) if !has_memory => Ending::OutOfMemory,
        (false, false) => Ending::OutOfTime,
    };
    let summary = Summary {
        buffers: plan.offsets().len(),
        lower_bound: plan.lower_bound(),
        first_total,
        first_time,
        total: plan.total(),
        time: started.elapsed(),
        ending,
    };
    Ok((problem, plan, summary))
}

/// Counts the milliseconds of the budget, on standard error if that is a terminal.
fn progress_bar(budget: Duration) -> ProgressBar {
    let template = "planning: {msg} {wide_bar} {elapsed} (Ctrl-C keeps the best)";
    let bar = ProgressBar::new(budget.as_millis().try_into().unwrap_or(u64::MAX))
        .with_style(ProgressStyle::with_template(template).expect("the template is well formed"))
        .with_finish(ProgressFinish::AndClear);
    bar.set_message("a first plan");
    bar
}
