//! `tensalloc replay`.

mod host;
mod summary;

use std::env;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tensalloc::profile::Action;
use tensalloc::profile::trace::Reader;

use crate::{memory, progress};
use host::{Call, Host};
use summary::{Size, Summary, Tally};

/// Calls are read in batches, so that the clock runs for replaying and not for parsing. This many
/// hide the cost of reading the clock, in 128 KiB.
const BATCH_CALLS: usize = 4096;

/// A batch also ends once it writes this much, so that the progress bar keeps moving.
const BATCH_BYTES: u64 = 1 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// The trace, or - for standard input
    trace: PathBuf,

    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,

    /// Fail rather than hold more than this, as in 512M or 4GiB [default: TENSALLOC_LIMIT, or the
    /// memory available]
    #[arg(long, value_name = "BYTES", value_parser = parse_size)]
    capacity: Option<u64>,
}

/// Every unit is binary, as in `TENSALLOC_LIMIT`.
fn parse_size(text: &str) -> Result<u64, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text)
}

/// Replays the trace, and returns the report.
pub fn run(args: &Args) -> Result<String> {
    // The heap's limit becomes the capacity, which is applied only while blocks are allocated.
    tensalloc::set_limit(None);
    let limit = || parse_size(env::var("TENSALLOC_LIMIT").ok()?.trim()).ok();
    let capacity = args.capacity.or_else(limit).or_else(memory::available);
    let (name, summary) = if args.trace == Path::new("-") {
        ("standard input".into(), replay(io::stdin().lock(), capacity, None))
    } else {
        (args.trace.display().to_string(), replay_file(&args.trace, capacity))
    };
    let summary = summary.context(name.clone())?;
    if summary.tally.allocations == 0 {
        let _ = writeln!(io::stderr(), "warning: {name}: the trace has no allocations");
    }
    Ok(if args.json { summary.to_json().to_string() } else { summary.to_string() })
}

fn replay_file(path: &Path, capacity: Option<u64>) -> Result<Summary> {
    let mut file = File::open(path)?;
    let metadata = file.metadata()?;
    ensure!(!metadata.is_dir(), "this is a folder: give one trace");
    let mut to_write = None;
    // A named pipe can be read only once.
    if metadata.is_file() {
        let bar = progress::bar("checking", Some(metadata.len()));
        to_write = Some(check(BufReader::new(bar.wrap_read(&file)), capacity)?);
        file.rewind()?;
        tensalloc::trim();
    }
    replay(BufReader::new(file), capacity, to_write)
}

/// Finds a malformed line or too high a peak before any time or memory is spent on the blocks.
/// Returns how many bytes a replay will write.
fn check(input: impl BufRead, capacity: Option<u64>) -> Result<u64> {
    let mut reader = Reader::new(input);
    let mut tally = Tally::default();
    while let Some(event) = reader.next().transpose()? {
        tally.count(&event.action, reader.line());
    }
    check_fit(&tally, capacity).map(|()| tally.allocated)
}

fn check_fit(tally: &Tally, capacity: Option<u64>) -> Result<()> {
    match capacity {
        Some(capacity) if tally.peak_live > capacity => bail!(
            "line {}: the trace does not fit: {} are live here, and {} are available; \
             free some memory or set --capacity higher",
            tally.peak_line,
            Size(tally.peak_live),
            Size(capacity),
        ),
        _ => Ok(()),
    }
}

fn replay(input: impl BufRead, capacity: Option<u64>, to_write: Option<u64>) -> Result<Summary> {
    let bar = progress::bar("replaying", to_write);
    let mut reader = Reader::new(input);
    let mut summary = Summary::default();
    let mut host = Host::new(capacity);
    let mut batch = Vec::with_capacity(BATCH_CALLS);
    loop {
        read_batch(&mut reader, &mut summary.tally, &mut batch)?;
        if batch.is_empty() {
            summary.peak_rss = memory::peak_rss();
            return Ok(summary);
        }
        check_fit(&summary.tally, capacity)?;
        host.prepare(&batch).context("no memory to keep track of the live blocks")?;
        let started = Instant::now();
        let outcome = host.perform(&batch);
        summary.time += started.elapsed();
        outcome.map_err(|call| {
            anyhow!(
                "line {}: the trace does not fit: the heap refused {} with {} live, and {} \
                 available; free some memory, or set --capacity or `ulimit -v` higher",
                call.line,
                Size(call.bytes.unwrap_or(0)),
                Size(host.live()),
                capacity.map_or("an unknown amount".into(), |bytes| Size(bytes).to_string()),
            )
        })?;
        bar.set_position(summary.tally.allocated);
    }
}

/// Leaves `batch` empty only at the end of the trace.
fn read_batch(
    reader: &mut Reader<impl BufRead>,
    tally: &mut Tally,
    batch: &mut Vec<Call>,
) -> Result<()> {
    batch.clear();
    let mut written = 0_u64;
    while batch.len() < BATCH_CALLS && written < BATCH_BYTES {
        let Some(event) = reader.next().transpose()? else {
            break;
        };
        let line = reader.line();
        tally.count(&event.action, line);
        let (slot, bytes) = match event.action {
            Action::Alloc(block) => (block.slot, Some(block.bytes)),
            Action::Free(block) => (block.slot, None),
            _ => continue,
        };
        written = written.saturating_add(bytes.unwrap_or(0));
        batch.push(Call { slot, bytes, line });
    }
    Ok(())
}
