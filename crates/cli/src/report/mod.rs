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

use std::fs;
use std::io::{self, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tensalloc::profile::trace::Reader;

use crate::progress;
use crate::source::{self, is_standard_stream};
use analysis::Analysis;

#[derive(clap::Args)]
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
    let output = args.output();
    let name = source::name(&args.trace);
    let analysis = read(&args.trace, &output).with_context(|| name.display().to_string())?;
    if analysis.allocations() == 0 {
        let _ = writeln!(io::stderr(), "warning: {}: the trace has no allocations", name.display());
    }
    // Pages get passed around, and the folder is nobody else's business.
    let title = name.file_name().unwrap_or_default().to_string_lossy();
    let page = page::render(&analysis.finish(&title));
    if is_standard_stream(&output) {
        return Ok(page);
    }
    fs::write(&output, page).with_context(|| {
        format!("cannot write {} (--output names another place)", output.display())
    })?;
    Ok(format!("wrote {}", output.display()))
}

fn read(path: &Path, output: &Path) -> Result<Analysis> {
    let (input, bytes) = source::open(path, "one trace")?;
    let is_output = output.canonicalize().is_ok_and(|page| path.canonicalize().ok() == Some(page));
    ensure!(
        is_standard_stream(path) || !is_output,
        "the page would replace the trace: give another --output"
    );
    let bar = progress::bar("reading", bytes);
    let mut reader = Reader::new(BufReader::new(bar.wrap_read(input)));
    let mut analysis = Analysis::default();
    while let Some(event) = reader.next().transpose()? {
        analysis.add(event, reader.line());
    }
    Ok(analysis)
}
