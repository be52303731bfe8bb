//! A pool's state and history, as PyTorch's memory_viz reads them.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use serde_pickle::{HashableValue, SerOptions, Value};

use crate::Device;
use crate::cuda::pool::Pool;
use crate::cuda::pool::internal::{BlockState, Segment, SegmentBlock};
use crate::profile::{Action, Event, Profile};

/// What a [`Pool`] holds at one moment, for <https://pytorch.org/memory_viz>.
///
/// Drop the saved file on that page, or run `python -m torch.cuda._memory_viz stats memory.pickle`.
///
/// ```
/// # #[cfg(not(target_os = "linux"))] return Ok(());
/// # #[cfg(target_os = "linux")] let _sim = cuda_sim::Sim::new(Default::default());
/// use tensalloc::cuda::{Pool, Snapshot};
/// use tensalloc::profile::Profiler;
///
/// # let dir = tempfile::tempdir()?;
/// # std::env::set_current_dir(&dir)?;
/// let pool = Pool::new(0)?;
/// let profiler = Profiler::start()?;
/// let weights = pool.stream()?.builder().zeroed(64 << 20)?;
/// Snapshot::of(&pool).with_history(&profiler.stop()).save("memory.pickle")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Snapshot {
    ordinal: u16,
    segments: Vec<Segment>,
    history: Vec<Event>,
}

/// The viewer reads no integer of more than eight bytes, which is how a `u64` would be written.
fn int(value: u64) -> Value {
    Value::I64(value.cast_signed())
}

fn text(value: &str) -> Value {
    Value::String(value.into())
}

fn dict<const N: usize>(entries: [(&str, Value); N]) -> Value {
    Value::Dict(entries.map(|(key, value)| (HashableValue::String(key.into()), value)).into())
}

/// A tag's scopes as a stack trace, innermost first.
fn frames(event: Option<&Event>) -> Value {
    let scopes =
        event.and_then(|event| event.tag.as_deref()).into_iter().flat_map(|it| it.rsplit('/'));
    let frame = |name| dict([("filename", text("scope")), ("line", int(0)), ("name", text(name))]);
    Value::List(scopes.map(frame).collect())
}

fn entry(action: &str, address: u64, size: u64, stream: u64, event: Option<&Event>) -> Value {
    let time = event.and_then(|event| event.time).unwrap_or_default();
    dict([
        ("action", text(action)),
        ("addr", int(address)),
        ("size", int(size)),
        ("stream", int(stream)),
        ("frames", frames(event)),
        ("time_us", int(time.as_micros() as u64)),
    ])
}

impl Snapshot {
    /// The mapped ranges of `pool`, and the blocks in them.
    pub fn of(pool: &Pool) -> Self {
        Self { ordinal: pool.ordinal(), segments: pool.segments(), history: Vec::new() }
    }

    /// Adds the timeline: what `profile` saw on the pool's device, with its scopes for stack traces.
    /// It should end when the snapshot was taken.
    ///
    /// A profile does not say when ranges were mapped, so the viewer's timeline of cached segments is flat,
    /// and a failed request shows no free bytes.
    #[must_use]
    pub fn with_history(self, profile: &Profile) -> Self {
        let here = Device::Cuda(self.ordinal);
        let is_here = |event: &&Event| match event.action {
            Action::Alloc(block) | Action::Free(block) => {
                block.device == here && event.address.is_some()
            }
            Action::OutOfMemory { device, .. } => device == here,
            Action::Step => false,
        };
        Self { history: profile.events.iter().filter(is_here).cloned().collect(), ..self }
    }

    /// Writes the snapshot as a pickle.
    pub fn write(&self, mut out: impl Write) -> io::Result<()> {
        let mut traces = vec![Value::List(Vec::new()); usize::from(self.ordinal)];
        traces.push(Value::List(self.trace()));
        let origins = self.origins();
        let segments =
            self.segments.iter().map(|segment| self.segment(segment, &origins)).collect();
        let all =
            dict([("segments", Value::List(segments)), ("device_traces", Value::List(traces))]);
        serde_pickle::value_to_writer(&mut out, &all, SerOptions::new()).map_err(|error| {
            match error {
                serde_pickle::Error::Io(error) => error,
                error => io::Error::other(error),
            }
        })?;
        out.flush()
    }

    /// Writes the snapshot to a file, by custom named `*.pickle`.
    pub fn save(&self, path: impl AsRef<Path>) -> io::Result<()> {
        self.write(BufWriter::new(File::create(path)?))
    }

    /// The allocations that the history never frees, by address.
    fn origins(&self) -> HashMap<Option<u64>, &Event> {
        let mut live = HashMap::new();
        for event in &self.history {
            match event.action {
                Action::Alloc(_) => live.insert(event.address, event),
                Action::Free(_) => live.remove(&event.address),
                _ => None,
            };
        }
        live
    }

    fn segment(&self, segment: &Segment, origins: &HashMap<Option<u64>, &Event>) -> Value {
        let bytes = |counts: fn(&SegmentBlock) -> bool| {
            int(segment.blocks.iter().filter(|it| counts(it)).map(|it| it.size as u64).sum())
        };
        let block = |block: &SegmentBlock| {
            let (state, origin) = match block.state {
                BlockState::Live => {
                    ("active_allocated", origins.get(&Some(block.address)).copied())
                }
                BlockState::Pending => ("active_pending_free", None),
                BlockState::Free => ("inactive", None),
            };
            let requested = match origin.map(|event| event.action) {
                Some(Action::Alloc(asked)) => asked.bytes.min(block.size as u64),
                _ => block.size as u64,
            };
            dict([
                ("address", int(block.address)),
                ("size", int(block.size as u64)),
                ("requested_size", int(requested)),
                ("state", text(state)),
                ("frames", frames(origin)),
            ])
        };
        dict([
            ("device", int(self.ordinal.into())),
            ("address", int(segment.address)),
            ("total_size", int(segment.size as u64)),
            ("allocated_size", bytes(|it| matches!(it.state, BlockState::Live))),
            ("active_size", bytes(|it| !matches!(it.state, BlockState::Free))),
            // A range serves every stream.
            ("stream", int(0)),
            ("segment_type", text("large")),
            ("segment_pool_id", Value::Tuple(vec![int(0), int(0)])),
            ("is_expandable", Value::Bool(true)),
            ("frames", frames(None)),
            ("blocks", Value::List(segment.blocks.iter().map(block).collect())),
        ])
    }

    fn trace(&self) -> Vec<Value> {
        let mut trace = Vec::new();
        for event in &self.history {
            let address = event.address.unwrap_or(0);
            let mut add = |action, bytes, stream| {
                trace.push(entry(action, address, bytes, stream, Some(event)));
            };
            match event.action {
                Action::Alloc(block) => add("alloc", block.bytes, block.stream),
                Action::Free(block) => {
                    add("free_requested", block.bytes, block.stream);
                    add("free_completed", block.bytes, block.stream);
                }
                Action::OutOfMemory { bytes, stream, .. } => trace.push(dict([
                    ("action", text("oom")),
                    ("size", int(bytes)),
                    ("stream", int(stream)),
                    ("device_free", int(0)),
                    ("frames", frames(Some(event))),
                ])),
                Action::Step => {}
            }
        }
        // The viewer walks back from the end, and needs a segment under each block that it meets.
        let gone = self.unmapped().into_iter();
        trace.extend(gone.map(|(start, end)| entry("segment_unmap", start, end - start, 0, None)));
        trace
    }

    /// The ranges that the history uses and the pool no longer maps, each as its start and end.
    fn unmapped(&self) -> Vec<(u64, u64)> {
        // How many blocks, and how many segments, begin at each address, less those that end.
        let mut edges = BTreeMap::<u64, [i64; 2]>::new();
        let mut cover = |layer: usize, start: u64, size: u64| {
            edges.entry(start).or_default()[layer] += 1;
            edges.entry(start.saturating_add(size)).or_default()[layer] -= 1;
        };
        for event in &self.history {
            if let (Action::Alloc(block) | Action::Free(block), Some(start)) =
                (event.action, event.address)
            {
                cover(0, start, block.bytes);
            }
        }
        self.segments.iter().for_each(|it| cover(1, it.address, it.size as u64));
        let (mut ranges, mut start, mut blocks, mut segments) = (Vec::new(), None, 0, 0);
        for (address, change) in edges {
            (blocks, segments) = (blocks + change[0], segments + change[1]);
            if blocks > 0 && segments == 0 {
                start.get_or_insert(address);
            } else if let Some(start) = start.take() {
                ranges.push((start, address));
            }
        }
        ranges
    }
}

impl core::fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Snapshot")
            .field("device", &Device::Cuda(self.ordinal))
            .field("segments", &self.segments.len())
            .field("events", &self.history.len())
            .finish()
    }
}
