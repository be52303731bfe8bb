//! `cargo compare`: whole programs, a process per allocator, interleaved.

mod allocators;
mod charts;
mod idle;
mod instructions;
mod process;
mod programs;
mod report;
mod results;
mod table;

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use workloads::{Job, Suite, Workload};

use allocators::Allocator;
use programs::Programs;
use results::Results;
use table::Style;

/// Runs whole programs on tensalloc and its peers, and compares their time and memory.
#[derive(Parser)]
#[command(bin_name = "cargo compare", args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    comparison: Comparison,
}

#[derive(Subcommand)]
enum Command {
    /// Only build, and list the binaries, which run one workload: `BINARY WORKLOAD [THREADS]`
    Build,
    /// Count the instructions in an allocation and its free; needs valgrind
    Instructions {
        #[command(flatten)]
        output: Output,
    },
    /// Print saved results
    Report {
        results: PathBuf,
        #[command(flatten)]
        output: Output,
    },
    /// Draw saved results, and measure and draw a busy-then-idle run
    Charts {
        results: PathBuf,
        /// Where the SVG files go
        #[arg(long, value_name = "DIR", default_value = "docs")]
        out: PathBuf,
    },
}

#[derive(Args)]
struct Comparison {
    /// Threads in each workload
    #[arg(short, long, default_value = "2")]
    threads: NonZero<usize>,
    /// Runs of each workload on each allocator
    #[arg(short, long, default_value = "5")]
    runs: NonZero<usize>,
    /// Only these suites
    #[arg(short, long, value_delimiter = ',')]
    suite: Vec<SuiteFilter>,
    /// Only these workloads
    #[arg(short, long, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(workloads::ALL.iter().map(|w| w.name)))]
    workload: Vec<String>,
    /// Only these allocators
    #[arg(short, long, value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(allocators::ALL.iter().map(|a| a.name)))]
    allocator: Vec<String>,
    /// Write every run to this file, as JSON
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Add to the runs already in that file
    #[arg(long, requires = "save")]
    append: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
struct Output {
    /// Print the tables as Markdown
    #[arg(long)]
    markdown: bool,
}

impl Output {
    fn style(&self) -> Style {
        if self.markdown { Style::Markdown } else { Style::Plain }
    }

    fn print(&self, results: &Results) {
        print!("{}", report::render(results, self.style()));
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum SuiteFilter {
    /// Small objects
    Small,
    /// Tensors, traces included
    Tensor,
    /// The tensor suite without its traces
    Buffers,
    /// The tensor suite's traces
    Traces,
    /// Other people's programs, which the heap is never tuned on
    HeldOut,
}

impl SuiteFilter {
    fn admits(self, workload: &Workload) -> bool {
        matches!(
            (self, workload.suite, workload.job),
            (Self::Small, Suite::Small, _)
                | (Self::Tensor, Suite::Tensor, _)
                | (Self::Buffers, Suite::Tensor, Job::Code(_))
                | (Self::Traces, _, Job::Trace)
                | (Self::HeldOut, Suite::HeldOut, _)
        )
    }
}

impl Comparison {
    fn workloads(&self) -> Vec<&'static Workload> {
        workloads::ALL
            .iter()
            .filter(|w| {
                w.suite != Suite::HeldOut || !self.suite.is_empty() || !self.workload.is_empty()
            })
            .filter(|w| self.suite.is_empty() || self.suite.iter().any(|suite| suite.admits(w)))
            .filter(|w| self.workload.is_empty() || self.workload.iter().any(|n| n == w.name))
            .collect()
    }

    fn earlier_results(&self) -> Result<Results> {
        let threads = self.threads.get();
        let results = match &self.save {
            Some(path) if self.append && path.exists() => Results::load(path)?,
            _ => Results::new(threads),
        };
        ensure!(
            results.threads == threads,
            "cannot append runs on {threads} threads to runs on {}",
            results.threads
        );
        Ok(results)
    }

    fn run(&self) -> Result<Results> {
        let workloads = self.workloads();
        ensure!(!workloads.is_empty(), "no workload passes both filters");
        let mut results = self.earlier_results()?;
        let programs = Programs::build()?;
        let mut allocators = Vec::new();
        for (allocator, description) in allocators::select(&self.allocator, &programs)? {
            results.allocators.insert(allocator.name.into(), description);
            allocators.push(allocator);
        }
        for (index, workload) in workloads.iter().enumerate() {
            eprintln!("[{}/{}] {}", index + 1, workloads.len(), workload.name);
            if let Job::Trace = workload.job {
                let peak = programs.pack_trace(workload.name)?;
                results.peak_live.insert(workload.name.into(), peak);
            }
            for _ in 0..self.runs.get() {
                round(workload, &allocators, &programs, &mut results)?;
                if let Some(path) = &self.save {
                    results.save(path)?;
                }
            }
        }
        Ok(results)
    }
}

/// Runs a workload once on each allocator.
fn round(
    workload: &Workload,
    allocators: &[&Allocator],
    programs: &Programs,
    results: &mut Results,
) -> Result<()> {
    // A process starts faster on pages that its predecessor just freed, so the order must vary.
    let mut order = allocators.to_vec();
    fastrand::shuffle(&mut order);
    for allocator in order {
        let peak = results.highest_peak(workload.name) as usize;
        process::prime_memory(peak + peak / 4).context("priming memory")?;
        let command = allocator.command(programs, workload.name, results.threads);
        process::measure(command)
            .and_then(|run| results.record(workload.name, allocator.name, &run))
            .with_context(|| format!("{} on {}", workload.name, allocator.name))?;
    }
    Ok(())
}

fn build() -> Result<()> {
    let programs = Programs::build()?;
    for workload in workloads::ALL {
        if let Job::Trace = workload.job {
            programs.pack_trace(workload.name)?;
        }
    }
    for allocator in allocators::ALL {
        println!("{:<18} {}", allocator.name, allocator.shell(&programs));
    }
    Ok(())
}

fn count_instructions(style: Style) -> Result<()> {
    let rows = instructions::count(&Programs::build()?)?;
    print!("{}", table::render("Instructions in a pair", &rows, style));
    Ok(())
}

fn draw(results: &Path, out: &Path) -> Result<()> {
    let results = Results::load(results)?;
    charts::time_against_memory(&results, &out.join("time-memory.svg"))?;
    let programs = Programs::build()?;
    let names: Vec<_> = results.allocators.into_keys().collect();
    let allocators = allocators::select(&names, &programs)?;
    let allocators = allocators.into_iter().map(|(allocator, _)| allocator);
    let allocators = allocators.filter(|allocator| allocator.role.is_charted());
    let curves = idle::measure(allocators, &programs)?;
    charts::busy_then_idle(&curves, &out.join("busy-idle.svg"))
}

fn run(cli: Cli) -> Result<()> {
    match cli.command {
        None => cli.comparison.output.print(&cli.comparison.run()?),
        Some(Command::Build) => build()?,
        Some(Command::Instructions { output }) => count_instructions(output.style())?,
        Some(Command::Report { results, output }) => output.print(&Results::load(&results)?),
        Some(Command::Charts { results, out }) => draw(&results, &out)?,
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
