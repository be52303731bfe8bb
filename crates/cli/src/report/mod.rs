//! `tensalloc report`.
//!
//! The input is a sampled profile or a trace, as its first bytes say. A trace is read once. Each part of the
//! page keeps a summary of bounded size, or one that grows only with the blocks live at once, and gives it
//! to the page's script as JSON.

mod analysis;
mod device;
#[cfg_attr(
    not(all(
        any(target_os = "linux", target_os = "macos"),
        any(target_arch = "x86_64", target_arch = "aarch64"),
        target_pointer_width = "64"
    )),
    path = "no_dry_run.rs"
)]
mod dry_run;
mod growth;
mod life;
mod page;
mod peak;
mod sampled;
mod saving;
mod sizes;
mod timeline;

use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::HumanCount;
use tensalloc::profile::sampled::{is_pprof, read_pprof};

use crate::events::{Events, Limits};
use crate::output::Output;
use crate::source::{self, is_standard_stream};
use crate::{memory, progress};
use analysis::Analysis;
use sampled::Quoting;

#[derive(clap::Args)]
#[command(after_help = format!(
    "Limits: a trace with {} blocks live at once, on any number of streams; and TENSALLOC_LIMIT, or else the \
     memory available. Past one, the exit status is 1 and no file is changed.",
    HumanCount(Limits::HOST.live_blocks),
))]
pub struct Args {
    /// The profile or the trace, or - for standard input
    input: PathBuf,

    /// Where to write the page, or - for standard output [default: INPUT.html]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Do not quote the source lines that a profile points to
    ///
    /// Otherwise the lines are read when the page is made, and marked if their file is newer than
    /// the profile. Since a profile may come from someone else, only regular files of at most 4 MiB
    /// with a source language's extension are opened, and names are always shown as text.
    #[arg(long)]
    no_source: bool,
}

impl Args {
    fn output(&self) -> PathBuf {
        self.output.clone().unwrap_or_else(|| {
            if is_standard_stream(&self.input) {
                return "report.html".into();
            }
            // Added to the name, since the traces of one run differ only in their extensions.
            let mut name = self.input.clone().into_os_string();
            name.push(".html");
            name.into()
        })
    }
}

/// Writes the page, and returns where it is; or returns the page itself, for standard output.
pub fn run(args: &Args) -> Result<String> {
    memory::limit_heap(memory::budget());
    let name = source::name(&args.input);
    let in_input = || name.display().to_string();
    let (input, bytes) =
        source::open(&args.input, "one profile or trace").with_context(in_input)?;
    // A place that cannot be written is reported now, and not after the input is read.
    let path = args.output();
    let output = (!is_standard_stream(&path)).then(|| Output::probe(&path)).transpose();
    let output = output.map_err(|error| anyhow!("{error:#} (--output names another place)"))?;
    ensure!(
        !output.iter().any(|output| output.replaces(&args.input)),
        "the page would replace its input: give another --output"
    );
    let page = draw(args, input, bytes).with_context(in_input)?;
    let Some(output) = output else {
        return Ok(page);
    };
    output.write(|file| file.write_all(page.as_bytes()))?;
    Ok(format!("wrote {}", path.display()))
}

fn draw(args: &Args, mut input: impl Read, bytes: Option<u64>) -> Result<String> {
    let name = source::name(&args.input);
    // Pages get passed around, and the folder is nobody else's business.
    let title = name.file_name().unwrap_or_default().to_string_lossy();
    let mut start = Vec::new();
    input.by_ref().take(2).read_to_end(&mut start)?;
    let input = start.as_slice().chain(input);
    let is_named_profile = name.extension().is_some_and(|extension| extension == "pprof");
    if !is_pprof(&start) && !is_named_profile {
        let analysis = read_trace(input, bytes)?;
        if analysis.allocations() == 0 {
            warn(name, "the trace has no allocations");
        }
        return Ok(page::render(page::TRACE, &analysis.finish(&title)));
    }
    ensure!(!start.is_empty(), "the file is empty: run `tensalloc profile` again");
    let profile = read_pprof(input)?;
    if profile.sites.is_empty() {
        warn(name, "the profile has no samples: a shorter --interval takes more");
    }
    let file = (!is_standard_stream(&args.input)).then_some(&args.input);
    let written = file.and_then(|file| file.metadata().ok()?.modified().ok());
    let quoting = if args.no_source { Quoting::Off } else { Quoting::On(written) };
    Ok(page::render(page::PROFILE, &sampled::to_json(&profile, &title, quoting)))
}

fn warn(name: &Path, warning: &str) {
    let _ = writeln!(io::stderr(), "warning: {}: {warning}", name.display());
}

fn read_trace(input: impl Read, bytes: Option<u64>) -> Result<Analysis> {
    let bar = progress::bar("reading", bytes);
    // TENSALLOC_LIMIT is the heap's, so the dry run's tables are held only to what the machine has.
    let limits = Limits { memory: memory::available().max(memory::budget()), ..Limits::HOST };
    let mut events = Events::new(BufReader::new(bar.wrap_read(input)), limits);
    let mut analysis = Analysis::default();
    while let Some((event, line)) = events.next()? {
        analysis.add(event, line);
    }
    Ok(analysis)
}
