//! The figures that the page is given.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::{Value, json};

use crate::{MIB, Report};

fn device(trace: &str) -> Value {
    Report::of(trace).data()["devices"][0].take()
}

fn numbers(rows: &Value, key: impl serde_json::value::Index) -> Vec<u64> {
    rows.as_array().unwrap().iter().filter_map(|row| row[&key].as_u64()).collect()
}

#[test]
fn each_devices_peak_is_what_a_plain_count_finds() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut trace = String::from("v 2\n");
    // By device: the size and tag of each live id, and of those at the peak.
    let mut live = [BTreeMap::new(), BTreeMap::new()];
    let mut peaks = live.clone();
    let total = |blocks: &BTreeMap<u64, (u64, u8)>| blocks.values().map(|it| it.0).sum::<u64>();
    for _ in 0..30_000 {
        let id = random.u64(..200);
        let index = id as usize % 2;
        if live[index].remove(&id).is_some() {
            writeln!(trace, "f {id}").unwrap();
            continue;
        }
        let (bytes, tag, name) = (random.u64(..MIB), random.u8(..5), ["cpu", "cuda:3"][index]);
        writeln!(trace, "a {id} {bytes} 0 device={name} tag={tag}").unwrap();
        live[index].insert(id, (bytes, tag));
        if total(&live[index]) > total(&peaks[index]) {
            peaks[index] = live[index].clone();
        }
    }
    let data = Report::of(&trace).data();
    for (index, blocks) in peaks.iter().enumerate() {
        let device = &data["devices"][index];
        let peak = &device["peak"];
        assert_eq!([&peak["live"], &peak["count"]], [total(blocks), blocks.len() as u64]);
        assert_eq!(device["liveAtEnd"], total(&live[index]));
        for row in peak["byTag"]["rows"].as_array().unwrap() {
            let key = row["key"].as_str().unwrap().parse().ok();
            let with_tag = blocks.values().filter(|(_, tag)| key == Some(*tag));
            assert_eq!(row["bytes"], with_tag.map(|(bytes, _)| bytes).sum::<u64>());
        }
        let listed: u64 = numbers(&peak["byBlock"]["rows"], "bytes").iter().sum();
        assert_eq!(peak["byBlock"]["rest"]["bytes"], total(blocks) - listed);
        assert_eq!(numbers(&device["sizes"], "atPeak").iter().sum::<u64>(), total(blocks));
        let drawn = numbers(&device["timeline"]["event"]["buckets"], 2);
        assert_eq!(drawn.into_iter().max(), Some(total(blocks)));
        assert!(device["plan"]["bytes"].as_u64().unwrap() >= total(blocks));
    }
}

#[test]
fn the_peak_is_split_by_lifetime_and_stream() {
    let peak = &device("a 0 900 0\ns\na 1 80 18446744073709551615\na 2 7 0\nf 2\ns\nf 1\n")["peak"];
    assert_eq!(peak["at"], json!({ "event": 3, "time": 0, "step": 1 }));
    assert_eq!(peak["line"], 4);
    let lifetimes = &peak["byLifetime"]["rows"];
    assert_eq!([0, 1, 2].map(|row| &lifetimes[row]["key"]), ["kept", "carried", "temporary"]);
    assert_eq!(numbers(lifetimes, "bytes"), [900, 80, 7]);
    assert_eq!(numbers(&peak["byStream"]["rows"], "bytes"), [907, 80]);
    assert_eq!(peak["byStream"]["rows"][1]["key"], "18446744073709551615");
}

#[test]
fn sizes_fall_in_powers_of_two() {
    let sizes = &device("a 0 0 0\na 1 1023 0\nf 1\na 2 1024 0\na 3 2047 0\n")["sizes"];
    assert_eq!(numbers(sizes, "band"), [0, 10, 11]);
    assert_eq!(numbers(sizes, "count"), [1, 1, 2]);
    assert_eq!(numbers(sizes, "atPeak"), [0, 0, 3071]);
}

#[test]
fn a_plan_reuses_what_is_freed() {
    let plan = &device("a 0 4096 0\na 1 1024 0\nf 0\na 2 2048 0\na 3 2048 0\n")["plan"];
    assert_eq!([&plan["bytes"], &plan["lowerBound"], &plan["blocks"]], [5120, 5120, 4]);
}

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[test]
fn reserved_memory_says_where_it_is_from() {
    let recorded = device("v 2\na 0 100 0 reserved=7000\nf 0\n");
    assert_eq!(recorded["reserved"]["source"], "trace");
    assert_eq!(recorded["reserved"]["peak"], 7000);
    assert_eq!(numbers(&recorded["timeline"]["event"]["buckets"], 4), [7000]);

    let missed = device("v 2 heap\na 0 100 0 reserved=4096\na 1 9000 0\n");
    assert_eq!(missed["reserved"]["source"], "replay");
    assert!(missed["reserved"]["peak"].as_u64().unwrap() >= 9100);

    // More than the machine has, and still held after it is freed.
    let bytes = 200 << 30;
    let replayed = device(&format!("a 0 {bytes} 0\nf 0\n"));
    assert_eq!(replayed["reserved"]["source"], "replay");
    let held = numbers(&replayed["timeline"]["event"]["buckets"], 4);
    assert!(held.len() == 2 && held.iter().all(|held| (bytes..bytes + 8 * MIB).contains(held)));

    let on_gpu = device("v 2\na 0 100 0 device=cuda:0\n");
    assert_eq!([&on_gpu["reserved"]["source"], &on_gpu["reserved"]["peak"]], [&Value::Null; 2]);

    let impossible = device(&format!("a 0 64 0\na 1 {} 0\nf 0\nf 1\n", u64::MAX - 64));
    assert_eq!(impossible["reserved"]["source"], Value::Null);
    assert_eq!(numbers(&impossible["timeline"]["event"]["buckets"], 4), [0; 0]);
    assert!(impossible["plan"]["error"].is_string());
}

#[test]
fn a_long_recording_makes_a_small_page_that_keeps_its_spike() {
    let mut trace = String::from("v 2 heap\n");
    for id in 0..210_000 {
        let (bytes, time) = (if id == 123_457 { 64 * MIB } else { 16 + id % 16 }, id * 1000);
        writeln!(trace, "a {id} {bytes} 0 t={time}\nf {id} t={}\ns", time / 2).unwrap();
    }
    let report = Report::of(&trace);
    assert!(report.text().len() < 400_000);
    let data = report.data();
    let device = &data["devices"][0];
    for axis in ["event", "time"] {
        let highs = numbers(&device["timeline"][axis]["buckets"], 2);
        assert_eq!(Vec::from_iter(highs.into_iter().filter(|&high| high > 31)), [64 * MIB]);
    }
    assert_eq!([&data["end"]["step"], &data["stepStride"]], [210_000, 512]);
    assert_eq!(device["plan"]["bytes"], 64 * MIB);
    assert_eq!(device["plan"]["rest"], json!({ "band": 5, "count": 209_999, "peak": 31 }));
}

#[test]
fn tags_failures_and_devices_are_bounded_too() {
    let mut trace = String::from("v 2\n");
    let long = "x".repeat(2000);
    for id in 0..1000 {
        writeln!(trace, "a {id} 64 0 tag={long}{id}\no 64 0 tag={long}").unwrap();
        writeln!(trace, "a 1{id:04} 64 0 device=cuda:{id}").unwrap();
    }
    let report = Report::of(&trace);
    assert!(report.text().len() < 200_000);
    let data = report.data();
    assert_eq!(data["leftOut"], 1000 - 31);
    assert_eq!(data["devices"][0]["failureCount"], 1000);
    assert_eq!(data["devices"][0]["peak"]["byTag"]["rest"]["rows"], 975);
}
