//! The sections, and the comparison.

#[macro_use]
mod bench;
mod captures;
mod memory;
mod pools;
mod process;
mod streams;

use std::collections::BTreeSet;
use std::process::Command;

use libtest_mimic::{Arguments, Trial};

use crate::support::{Config, Schedule, Sim};

const ANSWERS: &str = include_str!("../h100.txt");

/// Tells a child which section to print.
const SECTION: &str = "FACTS_SECTION";

/// What tensalloc calls and the card was never asked. The simulator follows `cuda.h` for these.
const UNASKED: [&str; 13] = [
    "cuCtxGetDevice",
    "cuCtxPushCurrent",
    "cuDeviceCanAccessPeer",
    "cuDeviceGetAttribute",
    "cuDeviceGetName",
    "cuDeviceTotalMem",
    "cuMemExportToShareableHandle",
    "cuMemImportFromShareableHandle",
    "cuMemPoolDestroy",
    "cuMemPoolSetAccess",
    "cuMemcpyPeerAsync",
    "cuStreamGetCtx",
    "cuUserObjectRelease",
];

pub fn main() {
    if let Ok(section) = std::env::var(SECTION) {
        return ask(&section);
    }
    let trial = |name, test: Box<dyn FnOnce() + Send>| {
        Trial::test(name, || {
            test();
            Ok(())
        })
    };
    let mut trials: Vec<_> =
        sections().map(|(name, card)| trial(name, Box::new(move || compare(name, card)))).collect();
    trials.push(trial("cover_the_calls_of_tensalloc", Box::new(cover_the_calls_of_tensalloc)));
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

fn sections() -> impl Iterator<Item = (&'static str, &'static str)> {
    ANSWERS.split("\n[").skip(1).map(|section| section.split_once("]\n").unwrap())
}

/// Prints the answers, and on standard error the calls that were made.
fn ask(section: &str) {
    let sim = Sim::new(Config { devices: 1, schedule: Schedule::Eager, ..Config::default() });
    let ask = match section {
        "contexts" => process::contexts,
        "fork" => process::fork,
        "host_functions" => process::host_functions,
        "exit" => process::exit,
        "blocks" => memory::blocks,
        "mappings" => memory::virtual_memory,
        "aliases" => memory::aliases,
        "pointers" => memory::pointers,
        "pinned" => memory::host_memory,
        "events" => streams::events,
        "streams" => streams::streams,
        "pools" => pools::pools,
        "capture_modes" => captures::modes,
        "captures" => captures::captures,
        _ => panic!("nothing asks about {section}"),
    };
    ask(&sim);
    sim.call_counts().keys().for_each(|call| eprintln!("{call}"));
    // Many questions break a rule on purpose.
    sim.take_violations();
}

fn run(section: &str) -> [String; 2] {
    let program = std::env::current_exe().unwrap();
    let output = Command::new(program).env(SECTION, section).output().unwrap();
    let [answers, calls] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success(), "{answers}{calls}");
    [answers, calls]
}

fn compare(section: &str, card: &str) {
    let [simulator, _] = run(section);
    for (simulator, card) in simulator.lines().zip(card.lines()) {
        assert_eq!(simulator, card, "the simulator (left) differs from the card (right)");
    }
    assert_eq!(simulator.lines().count(), card.lines().count());
}

fn cover_the_calls_of_tensalloc() {
    let source = include_str!("../../../../../src/cuda/driver/library.rs");
    let list = source.split_once("\nentry_points! {").unwrap().1.split_once('}').unwrap().0;
    let asked: String = sections().map(|(name, _)| run(name)[1].clone()).collect();
    let calls = list.split_whitespace().map(|name| name.trim_end_matches("_v2"));
    let unasked: BTreeSet<_> = calls.filter(|call| !asked.lines().any(|it| it == *call)).collect();
    assert_eq!(unasked, UNASKED.into(), "update this list and docs/cuda-sim.md");
}
