//! `tensalloc replay`.

mod device;
mod device_summary;
mod host;
mod summary;

use std::io::{self, BufRead, BufReader, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use indicatif::HumanCount;
use tensalloc::profile::Action;

use crate::events::{Events, Limits};
use crate::{memory, progress, source};
use device::{Replayer, Target};
use host::{Call, Host};
use summary::{Size, Summary, Tally};

/// Calls are read in batches, so that the clock runs for replaying and not for parsing. This many
/// hide the cost of reading the clock, in 128 KiB.
const BATCH_CALLS: usize = 4096;

/// A batch also ends once it writes this much, so that the progress bar keeps moving.
const BATCH_BYTES: u64 = 1 << 30;

type Trace = Events<Box<dyn BufRead>>;

#[derive(clap::Args)]
#[command(after_help = format!(
    "Limits: {} blocks live at once; {} streams on a GPU or `sim`, and any number on `cpu`; and for \
     the command's own memory TENSALLOC_LIMIT, or else what is available. Past one, the exit status \
     is 1.",
    HumanCount(Limits::HOST.live_blocks),
    HumanCount(Limits::DEVICE.streams.unwrap_or(u64::MAX)),
))]
pub struct Args {
    /// The trace, or - for standard input
    trace: PathBuf,

    /// Print the report as one JSON object
    ///
    /// Every replay has these keys: allocations, frees, steps and allocated_bytes; peak_live_bytes,
    /// the most requested bytes live at once; failed_requests, the trace's out-of-memory events,
    /// which are not replayed; and seconds, which leaves out reading the trace.
    ///
    /// On the host, peak_rss_bytes includes this command's own memory, and is null except on Linux
    /// and macOS.
    ///
    /// On a GPU, peak_reserved_bytes is the most that the pool held, stream_waits is how often it
    /// made a stream wait, and moves is how many handles it stitched. driver_calls,
    /// driver_calls_by_step and driver_calls_after_first_step count the calls that take, place or
    /// release memory. driver_ms and driver_ms_per_step_after_first are what those would take on an
    /// H100, and are null on a real GPU.
    #[arg(long)]
    json: bool,

    /// Fail rather than hold more than this, as in 512M or 4GiB [default: TENSALLOC_LIMIT, or the
    /// memory available; on a GPU, all of it]
    #[arg(long, value_name = "BYTES", value_parser = memory::parse_size)]
    capacity: Option<u64>,

    /// Where to replay: `cpu`, `cuda:N`, or `sim` for a simulated GPU of 80 GiB or --capacity
    ///
    /// A GPU's pool gets a stream for each of the trace's. On the simulator, a write completes 64
    /// events later, at the next step, or when the host waits for it, and a race makes the replay
    /// fail.
    #[arg(long, default_value = "cpu")]
    device: Target,

    /// On a GPU, grow the pool rather than make one stream wait for another
    #[arg(long)]
    no_stream_waits: bool,
}

/// Replays the trace, and returns the report.
pub fn run(args: &Args) -> Result<String> {
    let name = source::name(&args.trace).display().to_string();
    let replayer = match args.device {
        Target::Host => None,
        Target::Simulator => Some(Replayer::simulated(args.capacity)?),
        Target::Card(ordinal) => Some(Replayer::on_card(ordinal, args.capacity)?),
    };
    let (allocations, report) = match replayer {
        Some(replayer) => on_device(args, replayer),
        None if args.no_stream_waits => bail!("--no-stream-waits needs --device sim or cuda:N"),
        None => on_host(args),
    }
    .context(name.clone())?;
    if allocations == 0 {
        let _ = writeln!(io::stderr(), "warning: {name}: the trace has no allocations");
    }
    Ok(report)
}

/// How many allocations the trace has, and the report.
fn on_host(args: &Args) -> Result<(u64, String)> {
    let budget = memory::budget();
    let capacity = args.capacity.or(budget);
    // The reader may pass a small --capacity, so that it can say where the trace stops fitting.
    let ceiling = budget.and(budget.max(capacity));
    memory::limit_heap(ceiling);
    let (events, to_write) = open(&args.trace, capacity, Limits::HOST)?;
    let summary = replay(events, Host::new(capacity, ceiling), capacity, to_write)?;
    let report = if args.json { summary.to_json().to_string() } else { summary.to_string() };
    Ok((summary.tally.allocations, report))
}

/// As [`on_host`].
fn on_device(args: &Args, mut replayer: Replayer) -> Result<(u64, String)> {
    if args.no_stream_waits {
        replayer.forbid_stream_waits();
    }
    let budget = memory::budget();
    memory::limit_heap(budget);
    // What a real driver takes is not the command's to limit.
    let memory = budget.filter(|_| matches!(args.device, Target::Simulator));
    let (events, to_write) = open(&args.trace, args.capacity, Limits { memory, ..Limits::DEVICE })?;
    let summary = replayer.replay(events, to_write)?;
    let report = if args.json { summary.to_json().to_string() } else { summary.to_string() };
    Ok((summary.tally.allocations, report))
}

/// The trace and, if it could be checked first, how many bytes its replay will write.
fn open(path: &Path, capacity: Option<u64>, limits: Limits) -> Result<(Trace, Option<u64>)> {
    if source::is_standard_stream(path) {
        return Ok((Events::new(Box::new(io::stdin().lock()), limits), None));
    }
    let (mut file, length) = source::open_file(path, "one trace")?;
    let mut to_write = None;
    if length.is_some() {
        let bar = progress::bar("checking", length);
        to_write =
            Some(check(Events::new(BufReader::new(bar.wrap_read(&file)), limits), capacity)?);
        file.rewind()?;
        tensalloc::trim();
    }
    Ok((Events::new(Box::new(BufReader::new(file)), limits), to_write))
}

/// Finds a malformed line, a passed limit or too high a peak before any time or memory is spent on
/// the blocks. Returns how many bytes a replay will write.
fn check(mut events: Events<impl BufRead>, capacity: Option<u64>) -> Result<u64> {
    let mut tally = Tally::default();
    while let Some((event, line)) = events.next()? {
        tally.count(&event.action, line);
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

fn replay(
    mut events: Events<impl BufRead>,
    mut host: Host,
    capacity: Option<u64>,
    to_write: Option<u64>,
) -> Result<Summary> {
    let bar = progress::bar("replaying", to_write);
    let mut summary = Summary::default();
    let mut batch = Vec::with_capacity(BATCH_CALLS);
    loop {
        read_batch(&mut events, &mut summary.tally, &mut batch)?;
        if batch.is_empty() {
            summary.peak_rss = memory::peak_rss();
            return Ok(summary);
        }
        check_fit(&summary.tally, capacity)?;
        host.prepare(&batch);
        let started = Instant::now();
        let outcome = host.perform(&batch);
        summary.time += started.elapsed();
        if let Err(call) = outcome {
            // First, so that there is memory for the message.
            let live = host.finish();
            bail!(
                "line {}: the trace does not fit: the heap refused {} with {} live, and {} \
                 available; free some memory, or set --capacity or `ulimit -v` higher",
                call.line,
                Size(call.bytes.unwrap_or(0)),
                Size(live),
                capacity.map_or("an unknown amount".into(), |bytes| Size(bytes).to_string()),
            );
        }
        bar.set_position(summary.tally.allocated);
    }
}

/// Leaves `batch` empty only at the end of the trace.
fn read_batch(
    events: &mut Events<impl BufRead>,
    tally: &mut Tally,
    batch: &mut Vec<Call>,
) -> Result<()> {
    batch.clear();
    let mut written = 0_u64;
    while batch.len() < BATCH_CALLS && written < BATCH_BYTES {
        let Some((event, line)) = events.next()? else {
            break;
        };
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
