//! `run --record`: which process gets which file, and what becomes of the files that were there.

use std::fs;
use std::path::Path;

use tensalloc::profile::Action;
use tensalloc::profile::trace::Reader;

use crate::{Install, assert_says, stdout};

/// A command that allocates one buffer of a little over `mib` MiB.
fn copy(mib: u64) -> String {
    format!("dd if=/dev/zero of=/dev/null count=1 status=none bs={mib}M")
}

fn largest_mib(trace: &Path) -> u64 {
    let sizes = Reader::open(trace).unwrap().filter_map(|event| match event.unwrap().action {
        Action::Alloc(block) => Some(block.bytes >> 20),
        _ => None,
    });
    sizes.max().unwrap_or(0)
}

/// The files whose names start with `run`, by name.
fn names(install: &Install) -> Vec<String> {
    let names = fs::read_dir(&install.root).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.retain(|name| name.starts_with("run"));
    names.sort();
    names
}

fn record(install: &Install, script: &str) -> String {
    stdout(&mut install.command(&["run", "--record", "run", "--", "sh", "-c", script]))
}

#[test]
fn the_trace_is_the_programs_and_not_its_launchers_and_children_have_their_own() {
    let install = Install::new();
    let shell = record(&install, &format!("echo $$; cd /; {}; exec {}", copy(2), copy(3)));
    assert_eq!(largest_mib(&install.path("run")), 3);
    assert_eq!(largest_mib(&install.path(&format!("run.{}", shell.trim()))), 0);
    let all = names(&install).into_iter().map(|name| largest_mib(&install.path(&name)));
    assert_eq!(all.sum::<u64>(), 2 + 3);
}

#[test]
fn a_second_run_removes_the_first_ones_files_and_no_others() {
    let install = Install::new();
    record(&install, &format!("({}); {}; true", copy(2), copy(2)));
    assert!(names(&install).len() >= 3);
    fs::copy(install.path("run"), install.path("run.1")).unwrap();
    fs::write(install.path("run.2"), "notes").unwrap();
    fs::write(install.path("run.html"), "page").unwrap();
    stdout(install.command(&["run", "--record", "run"]).args(copy(5).split(' ')));
    assert_eq!(names(&install), ["run", "run.1", "run.2", "run.html"]);
    assert_eq!(largest_mib(&install.path("run")), 5);
}

#[test]
fn a_mistake_runs_nothing_and_loses_nothing() {
    let install = Install::new();
    let run = |trace, program| install.command(&["run", "--record", trace, program, "ran"]);
    fs::write(install.path("train.py"), "print()").unwrap();
    assert_says(&mut run("train.py", "echo"), 125, "exists and is not a heap recording");
    assert_eq!(fs::read_to_string(install.path("train.py")).unwrap(), "print()");
    assert_says(&mut run("bin", "echo"), 125, "not a regular file");
    assert_says(&mut run("absent/run", "echo"), 125, "cannot record to absent/run: No such file");

    record(&install, &format!("exec {}", copy(2)));
    assert_says(&mut run("run", "no-such-program"), 127, "not in PATH");
    assert_eq!(largest_mib(&install.path("run")), 2);
}

#[test]
fn a_rust_program_on_tensalloc_uses_the_preloaded_heap_and_its_one_trace() {
    let install = Install::new();
    fs::write(install.path("input"), format!("a 1 {} 0\nf 1\n", 7 << 20)).unwrap();
    stdout(&mut install.command(&["run", "--record", "run", "bin/tensalloc", "replay", "input"]));
    assert_eq!(names(&install), ["run"]);
    assert_eq!(largest_mib(&install.path("run")), 7);
}
