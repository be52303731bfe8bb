//! `tensalloc replay`.

mod host;
mod summary;

use std::io::BufRead;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, bail};
use bytesize::ByteSize;
use tensalloc::profile::Action;
use tensalloc::profile::trace::Reader;

use crate::input::Input;
use crate::memory;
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

    /// Fail rather than hold more than this, in bytes or as in 8GiB [default: the memory available]
    #[arg(long, value_name = "BYTES")]
    capacity: Option<ByteSize>,
}

/// Replays the trace, and returns the report.
pub fn run(args: &Args) -> Result<String> {
    let summary = check_and_replay(args).with_context(|| Input::name(&args.trace))?;
    Ok(if args.json {
        summary.to_json().to_string()
    } else {
        summary.to_string()
    })
}

fn check_and_replay(args: &Args) -> Result<Summary> {
    let mut input = Input::open(&args.trace)?;
    let capacity = args.capacity.map(|size| size.0).or_else(memory::available);
    if let Input::File(_) = input {
        check(input.read("checking")?, capacity)?;
        tensalloc::trim();
    }
    replay(input.read("replaying")?, capacity)
}

/// Finds a malformed line or too high a peak before any time or memory is spent on the blocks.
fn check(input: impl BufRead, capacity: Option<u64>) -> Result<()> {
    let mut reader = Reader::new(input);
    let mut tally = Tally::default();
    while let Some(event) = reader.next().transpose()? {
        tally.count(&event.action, reader.line());
    }
    check_fit(&tally, capacity)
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

fn replay(input: impl BufRead, capacity: Option<u64>) -> Result<Summary> {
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
        host.prepare(&batch)
            .context("no memory to keep track of the live blocks")?;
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
