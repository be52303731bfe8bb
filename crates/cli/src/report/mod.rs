//! `tensalloc report`.
//!
//! The trace is read once. Each part of the page keeps a summary of bounded size, or one that grows
//! only with the blocks live at once, and gives it to the page's script as JSON.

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
mod life;
mod page;
mod peak;
mod saving;
mod sizes;
mod timeline;

use std::io::{self, BufReader, Read, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::HumanCount;

use crate::events::{Events, Limits};
use crate::output::Output;
use crate::source::{self, is_standard_stream};
use crate::{memory, progress};
use analysis::Analysis;

#[derive(clap::Args)]
#[command(after_help = format!(
    "Limits: {} blocks live at once, on any number of streams; and TENSALLOC_LIMIT, or else the \
     memory available. Past one, the exit status is 1 and no file is changed.",
    HumanCount(Limits::HOST.live_blocks),
))]
pub struct Args {
    /// The trace, or - for standard input
    trace: PathBuf,

    /// Where to write the page, or - for standard output [default: TRACE.html]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Args {
    fn output(&self) -> PathBuf {
        self.output.clone().unwrap_or_else(|| {
            if is_standard_stream(&self.trace) {
                return "report.html".into();
            }
            // Added to the name, since the traces of one run differ only in their extensions.
            let mut name = self.trace.clone().into_os_string();
            name.push(".html");
            name.into()
        })
    }
}

/// Writes the page, and returns where it is; or returns the page itself, for standard output.
pub fn run(args: &Args) -> Result<String> {
    memory::limit_heap(memory::budget());
    let name = source::name(&args.trace);
    let in_trace = || name.display().to_string();
    let (input, bytes) = source::open(&args.trace, "one trace").with_context(in_trace)?;
    // A place that cannot be written is reported now, and not after the trace is read.
    let path = args.output();
    let output = (!is_standard_stream(&path)).then(|| Output::probe(&path)).transpose();
    let output = output.map_err(|error| anyhow!("{error:#} (--output names another place)"))?;
    ensure!(
        !output.iter().any(|output| output.replaces(&args.trace)),
        "the page would replace the trace: give another --output"
    );
    let analysis = read(input, bytes).with_context(in_trace)?;
    if analysis.allocations() == 0 {
        let _ = writeln!(io::stderr(), "warning: {}: the trace has no allocations", name.display());
    }
    // Pages get passed around, and the folder is nobody else's business.
    let title = name.file_name().unwrap_or_default().to_string_lossy();
    let page = page::render(&analysis.finish(&title));
    let Some(output) = output else {
        return Ok(page);
    };
    output.write(|file| file.write_all(page.as_bytes()))?;
    Ok(format!("wrote {}", path.display()))
}

fn read(input: impl Read, bytes: Option<u64>) -> Result<Analysis> {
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
