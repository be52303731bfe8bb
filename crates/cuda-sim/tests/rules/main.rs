//! What the simulator catches, what it lets through, and how it is controlled.
#![cfg(target_os = "linux")]

#[macro_use]
#[path = "../support/mod.rs"]
mod support;

mod control;
mod graphs;
mod kernels;
mod layer;
mod memory;
mod order;
mod pool;
mod process;

use support::*;

/// A machine with device 0 current, and two non-blocking streams there.
fn machine(config: Config) -> (Sim, CUstream, CUstream) {
    let sim = Sim::new(config);
    enter(0);
    (sim, stream(), stream())
}

fn manual() -> Config {
    Config { schedule: Schedule::Manual, ..Config::default() }
}

fn kinds(sim: &Sim) -> Vec<Kind> {
    let mut kinds: Vec<_> = sim.take_violations().iter().map(|it| it.kind).collect();
    kinds.dedup();
    kinds
}

/// What a program under test is given.
#[derive(Clone, Copy)]
struct Run<'a> {
    sim: &'a Sim,
    a: CUstream,
    b: CUstream,
    /// Whether to keep the rule.
    careful: bool,
}

/// Runs a program with and without its care, on every sort of schedule. Only the careless runs
/// may have violations, and each must have this sort.
#[track_caller]
fn caught(kind: Kind, program: impl Fn(Run)) {
    let fixed = [Schedule::Eager, Schedule::Manual, Schedule::Lag(2)];
    for (seed, schedule) in (0..).zip(fixed.into_iter().chain([Schedule::Random; 5])) {
        for careful in [true, false] {
            let (sim, a, b) = machine(Config { schedule, seed, ..Config::default() });
            program(Run { sim: &sim, a, b, careful });
            sim.complete();
            if careful {
                sim.assert_clean();
            } else {
                assert_eq!(kinds(&sim), [kind], "on {schedule:?} with seed {seed}");
            }
        }
    }
}

/// Requires `error` of a careless run, and success of a careful one.
#[track_caller]
fn refused(run: Run, result: CUresult, error: CUresult) {
    assert_eq!(result, if run.careful { CUDA_SUCCESS } else { error });
}
