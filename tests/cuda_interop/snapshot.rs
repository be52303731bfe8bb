//! Snapshots, held to what PyTorch's viewer assumes of them.

use std::collections::BTreeMap;
use std::env;
use std::process::Command;

use serde_pickle::{DeOptions, HashableValue, Value};
use tensalloc::cuda::{Pool, Snapshot};
use tensalloc::profile::{self, Profiler};

use crate::support::{MIB, Outcome, stalled};

fn field<'a>(dict: &'a Value, key: &str) -> &'a Value {
    let Value::Dict(dict) = dict else { panic!("{dict:?} is not a dict") };
    dict.get(&HashableValue::String(key.into())).unwrap_or_else(|| panic!("no {key} in {dict:?}"))
}

fn list(value: &Value) -> &[Value] {
    if let Value::List(list) = value { list } else { panic!("{value:?} is not a list") }
}

fn int(dict: &Value, key: &str) -> usize {
    let Value::I64(value) = field(dict, key) else { panic!("{key} is not a short integer") };
    *value as usize
}

fn text<'a>(dict: &'a Value, key: &str) -> &'a str {
    if let Value::String(text) = field(dict, key) { text } else { panic!("{key} is not a string") }
}

/// A pool on the second device, with a block from before the profile, a block from within it, a
/// range that has been given back, and a failed request. Also the bytes that it reserves.
fn pickled() -> Outcome<(Vec<u8>, usize)> {
    let _sim = stalled();
    let pool = Pool::new(1)?;
    let builder = pool.stream()?.builder();
    let _early = builder.zeroed(3 * MIB)?;
    let profiler = Profiler::start()?;
    let _kept = {
        let _outer = profile::scope("model");
        let _inner = profile::scope("attention");
        builder.zeroed(1000)?
    };
    drop(builder.zeroed(200 * MIB)?);
    assert!(builder.zeroed(1 << 40).is_err());
    pool.trim();
    let mut pickle = Vec::new();
    Snapshot::of(&pool).with_history(&profiler.stop()).write(&mut pickle)?;
    Ok((pickle, pool.stats().resident))
}

#[test]
fn blocks_tile_their_segments_and_the_history_can_be_walked_back() -> Outcome {
    let (pickle, reserved) = pickled()?;
    let snapshot = serde_pickle::value_from_slice(&pickle, DeOptions::new())?;
    let (mut mapped, mut live) = (Vec::new(), BTreeMap::new());
    for segment in list(field(&snapshot, "segments")) {
        let (start, mut end) = (int(segment, "address"), int(segment, "address"));
        for block in list(field(segment, "blocks")) {
            assert_eq!(int(block, "address"), end);
            if text(block, "state") == "active_allocated" {
                live.insert(end, block);
            }
            end += int(block, "size");
        }
        assert_eq!((int(segment, "device"), int(segment, "total_size")), (1, end - start));
        mapped.push(start..end);
    }
    assert_eq!(mapped.iter().map(|range| range.len()).sum::<usize>(), reserved);
    let mut sizes: Vec<_> = live.values().map(|block| int(block, "requested_size")).collect();
    sizes.sort();
    assert_eq!(sizes, [1000, 3 * MIB]);
    let kept = live.values().find(|block| int(block, "requested_size") == 1000).ok_or("lost")?;
    let scopes: Vec<_> = list(field(kept, "frames")).iter().map(|it| text(it, "name")).collect();
    assert_eq!(scopes, ["attention", "model"]);

    let [first, trace] = list(field(&snapshot, "device_traces")) else { panic!("two devices") };
    assert!(list(first).is_empty());
    let mut actions: Vec<_> = list(trace).iter().map(|entry| text(entry, "action")).collect();
    actions.dedup();
    assert_eq!(actions, ["alloc", "free_requested", "free_completed", "oom", "segment_unmap"]);
    for entry in list(trace).iter().rev().filter(|entry| text(entry, "action") != "oom") {
        let (start, size) = (int(entry, "addr"), int(entry, "size"));
        let is_mapped = |address| mapped.iter().any(|range| range.contains(&address));
        if text(entry, "action") == "segment_unmap" {
            assert!(!is_mapped(start) && !is_mapped(start + size - 1));
            mapped.push(start..start + size);
        } else {
            assert!(is_mapped(start) && is_mapped(start + size - 1));
        }
    }
    Ok(())
}

#[test]
#[ignore = "needs a Python with PyTorch: PYTHON, or python3"]
fn pytorch_reads_it() -> Outcome {
    const READ: &str = "import pickle, sys
from torch.cuda import _memory_viz as viz
snapshot = pickle.load(open(sys.argv[1], 'rb'))
assert viz.trace_plot(snapshot) and viz.segment_plot(snapshot)
print(viz.segsum(snapshot), viz.trace(snapshot), viz.memory(snapshot, format_flamegraph=str))";
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, pickled()?.0)?;
    let python = env::var_os("PYTHON").unwrap_or("python3".into());
    let output = Command::new(python).args(["-c", READ]).arg(file.path()).output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed = String::from_utf8(output.stdout)?;
    for expected in ["total_allocated: 3.0MiB", "raise OutOfMemoryError", "scope:0:attention 1000"]
    {
        assert!(printed.contains(expected), "{printed}");
    }
    Ok(())
}
