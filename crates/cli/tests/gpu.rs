//! `replay --device` and `doctor --gpu`, as a user runs them, on the simulator.
#![cfg(target_os = "linux")]

use std::fs;
use std::process::{Command, Output};

use serde_json::Value;

const MIB: u64 = 1 << 20;
const PROGRAM: &str = env!("CARGO_BIN_EXE_tensalloc");

fn replay_with(command: &mut Command, trace: &str, args: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, trace).unwrap();
    command.arg("replay").arg(file.path()).args(args).output().unwrap()
}

fn simulate(trace: &str, args: &[&str]) -> Output {
    replay_with(&mut Command::new(PROGRAM), trace, &[&["--device", "sim", "--json"], args].concat())
}

fn json(output: Output) -> Value {
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success());
    serde_json::from_slice(&output.stdout).unwrap()
}

fn figures<const N: usize>(report: &Value, keys: [&str; N]) -> [u64; N] {
    keys.map(|key| report[key].as_u64().unwrap_or_else(|| panic!("no {key} in {report}")))
}

#[track_caller]
fn assert_fails(output: Output, expected: &str) -> String {
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(message.contains(expected), "{message:?} should contain {expected:?}");
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    message.into()
}

/// One stream frees 256 MiB, and after `between` another asks for as much.
fn hand_over(between: &str) -> String {
    format!("a 1 {0} 1\nf 1\n{between}a 2 {0} 2\nf 2\n", 256 * MIB)
}

#[test]
fn a_warm_step_makes_no_driver_call() {
    let step = format!("s\na 1 {} 0\na 2 1000 0\na 3 0 0\nf 1\nf 2\nf 3\n", 100 * MIB);
    let report = json(simulate(&step.repeat(3), &[]));
    let keys = ["peak_live_bytes", "peak_reserved_bytes", "driver_calls", "stream_waits"];
    let [requested, reserved, calls, waits] = figures(&report, keys);
    assert_eq!((requested, waits), (100 * MIB + 1000, 0));
    assert!((requested..2 * requested).contains(&reserved) && calls > 0);
    assert_eq!(report["driver_calls_by_step"].as_array().unwrap()[1..], [0, 0]);
    assert_eq!(report["driver_calls_after_first_step"], 0);
    assert_eq!(report["driver_ms_per_step_after_first"], 0.0);
    assert!(report["driver_ms"].as_f64().unwrap() > 0.0);

    let text =
        replay_with(&mut Command::new(PROGRAM), &step.repeat(2), &["--device", "sim"]).stdout;
    let text = String::from_utf8(text).unwrap();
    assert!(text.contains("0 of them after the first step: 0.00 ms a step"), "{text}");
}

#[test]
fn a_step_that_grows_the_pool_is_charged_for_it() {
    let report = json(simulate(&format!("s\na 1 1 0\ns\na 2 {} 0\ns\n", 500 * MIB), &[]));
    let by_step = report["driver_calls_by_step"].as_array().unwrap();
    assert!(by_step[1] != 0 && by_step[2] == 0);
    assert_eq!(report["driver_calls_after_first_step"], by_step[1]);
    assert!(report["driver_ms_per_step_after_first"].as_f64().unwrap() > 0.0);
}

#[test]
fn pending_memory_serves_another_stream_only_through_a_wait() {
    let keys = ["peak_reserved_bytes", "stream_waits"];
    let [reserved, waits] = figures(&json(simulate(&hand_over(""), &[])), keys);
    assert!(reserved < 512 * MIB && waits > 0, "{reserved} bytes, {waits} waits");
    let [reserved, waits] = figures(&json(simulate(&hand_over(""), &["--no-stream-waits"])), keys);
    assert!(reserved >= 512 * MIB && waits == 0, "{reserved} bytes, {waits} waits");
}

#[test]
fn work_completes_at_a_step_or_64_events_later() {
    let idle = |events: usize| "a 9 0 1\nf 9\n".repeat(events / 2);
    // The write is the first event, and its free the second.
    for (between, complete) in [("s\n".into(), true), (idle(62), true), (idle(60), false)] {
        let report = json(simulate(&hand_over(&between), &["--no-stream-waits"]));
        assert_eq!(figures(&report, ["peak_reserved_bytes"])[0] < 512 * MIB, complete, "{between}");
    }
}

#[test]
fn a_trace_that_does_not_fit_names_its_line() {
    let report = json(simulate(&hand_over(""), &["--capacity", "300M", "--no-stream-waits"]));
    assert!(figures(&report, ["peak_reserved_bytes"])[0] <= 300 * MIB);

    assert_fails(
        simulate(&hand_over(""), &["--capacity", "255M"]),
        "line 1: the trace does not fit",
    );
    // These pass the check of the live bytes, and are refused by the pool.
    assert_fails(
        simulate("s\na 1 10 0\n", &["--capacity", "10"]),
        "line 2: the trace does not fit",
    );
    for bytes in [81 << 30, i64::MAX as u64 - 64, u64::MAX] {
        assert_fails(simulate(&format!("a 1 {bytes} 0\n"), &[]), "line 1: the trace does not fit");
    }
    assert_fails(simulate("a 1 8 0\nf 2\n", &[]), "line 2");
}

#[test]
fn a_broken_rule_or_a_failed_call_fails_the_replay() {
    let failing = |rule| {
        let mut command = Command::new(PROGRAM);
        replay_with(command.env("CUDA_SIM_FAIL", rule), &hand_over(""), &["--device", "sim"])
    };
    assert_fails(failing("calls=cuStreamWaitEvent error=0"), "rules were broken");
    assert_fails(failing("calls=cuMemsetD8Async nth=2"), "line 3: cuMemsetD8Async failed");
}

#[test]
fn a_card_is_whatever_the_driver_offers() {
    let link = cuda_sim::link_dir();
    let on = |args: &[&str]| {
        replay_with(Command::new(PROGRAM).env("LD_LIBRARY_PATH", link.path()), &hand_over(""), args)
    };
    let report = json(on(&["--device", "cuda:1", "--capacity", "300M", "--json"]));
    let [reserved, calls] = figures(&report, ["peak_reserved_bytes", "driver_calls"]);
    assert!((256 * MIB..=300 * MIB).contains(&reserved) && calls > 0);
    assert!(report["driver_ms"].is_null());
    assert_fails(on(&["--device", "cuda:2"]), "there is no GPU cuda:2");
    assert_fails(on(&["--no-stream-waits"]), "needs --device");
    assert_eq!(on(&["--device", "gpu"]).status.code(), Some(2));
}

#[test]
fn the_simulator_is_looked_for_beside_the_program() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (program, library) =
        (folder.path().join("tensalloc"), folder.path().join("libcuda_sim.so"));
    fs::hard_link(PROGRAM, &program).unwrap();
    let run =
        || replay_with(&mut Command::new(&program), "a 1 8 0\n", &["--device", "sim", "--json"]);
    assert_fails(run(), "cargo build -p cuda-sim");
    fs::write(&library, "not a library").unwrap();
    assert_fails(run(), "not a usable simulator");
    fs::remove_file(&library).unwrap();
    std::os::unix::fs::symlink(cuda_sim::library(), &library).unwrap();
    assert_eq!(json(run())["peak_live_bytes"], 8);
}

fn doctor(variables: &[(&str, &str)]) -> Output {
    let link = cuda_sim::link_dir();
    let mut command = Command::new(PROGRAM);
    command.args(["doctor", "--gpu"]).env("LD_LIBRARY_PATH", link.path());
    command.envs(variables.iter().copied()).output().unwrap()
}

#[test]
fn the_doctors_calls_pass_on_the_simulator_which_it_does_not_call_a_card() {
    for settings in ["seed=1", "schedule=manual devices=1", "vmm=0 seed=2"] {
        let message = assert_fails(doctor(&[("CUDA_SIM", settings)]), "says nothing about a card");
        assert_eq!(message.matches("\nok  ").count(), 12, "{message}");
    }
}

#[test]
fn a_second_gpu_that_is_taken_does_not_fail_the_doctor() {
    // cuda:0 is retained by the pools, and by cudarc for the kernels and for pinned copies.
    let taken = [("CUDA_SIM_FAIL", "calls=cuDevicePrimaryCtxRetain nth=4 error=2")];
    let message = assert_fails(doctor(&taken), "says nothing about a card");
    assert!(message.contains("not tried, since cuda:1 cannot be used"), "{message}");
}

#[test]
fn the_doctor_notices_lost_waits_and_a_missing_or_full_gpu() {
    let lost = [("CUDA_SIM_FAIL", "calls=cuStreamWaitEvent error=0")];
    assert_fails(doctor(&lost), "FAILED  streams");
    assert_fails(doctor(&[("CUDA_SIM_FAIL", "calls=cuLaunchKernel error=0")]), "FAILED  kernels");
    assert_fails(doctor(&[("CUDA_SIM", "devices=0")]), "no GPU");
    assert_fails(doctor(&[("CUDA_SIM", "capacity=1000000")]), "the check needs 2.00 GiB");
}
