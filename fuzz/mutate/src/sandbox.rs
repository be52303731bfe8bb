//! Runs a test under bubblewrap, because a mutant may hang, fork, signal any process or delete any file.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use wait_timeout::ChildExt;

use crate::test::Test;

/// The most that a test can leave in each of its folders.
const FOLDER_BYTES: u64 = 4 << 30;

#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Passed,
    Failed,
    TimedOut,
}

/// Runs `test` with one more environment variable. It sees only its own processes, which all end with
/// it, and can write only to empty temporary folders and to the file `writable`.
pub fn run(
    test: &Test,
    (name, value): (&str, &OsStr),
    writable: Option<&Path>,
    limit: Duration,
) -> Result<End> {
    // When a mutant exhausts memory, the kernel kills the test before any other process.
    let mut command = Command::new("choom");
    command.args(["-n", "1000", "--", "bwrap", "--unshare-pid", "--die-with-parent"]);
    command.args(["--new-session", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]);
    let cargo_tmpdir = crate::schema::folder().join("target/tmp");
    for folder in [Path::new("/dev/shm"), &cargo_tmpdir] {
        command
            .args(["--perms", "1777", "--size", &FOLDER_BYTES.to_string(), "--tmpfs"])
            .arg(folder);
    }
    if let Some(file) = writable {
        command.arg("--bind").args([file, file]);
    }
    command.arg("--setenv").args([name.as_ref(), value]).arg("--chdir").arg(&cargo_tmpdir);
    command.arg(&test.program).args(&test.arguments).env("TMPDIR", &cargo_tmpdir);
    command.envs([
        ("LOOM_ALONE", "1"),
        ("PROPTEST_MAX_SHRINK_ITERS", "0"),
        ("RUST_BACKTRACE", "0"),
    ]);
    // Each mutant of a function that returns a large table adds a copy of it to the frame.
    command.env("RUST_MIN_STACK", (64 << 20).to_string());
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = command.spawn().context("cannot run choom")?;
    let end = match child.wait_timeout(limit)? {
        Some(status) if status.success() => End::Passed,
        Some(_) => End::Failed,
        None => End::TimedOut,
    };
    child.kill()?;
    child.wait()?;
    Ok(end)
}
